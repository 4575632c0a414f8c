"""cachefs run."""

from typing import Any

import click

from cachefs.cli import mount_flags, output


class _Command(click.Command):
    """click drops the `--`, which is all that tells the sources from the command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        words = args[end + 1 :]
        if not words and not ctx.resilient_parsing and not {*ctx.help_option_names} & {*args}:
            raise click.UsageError("give the command after --: cachefs run /nas/data -- ls", ctx)
        rest = super().parse_args(ctx, args[:end])
        ctx.params["words"] = words
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["SOURCE...", "[OPTIONS]", "--", "COMMAND..."]


@click.command(cls=_Command)
@click.argument("sources", metavar="SOURCE...", type=output.PATH, nargs=-1, required=True)
@click.option("--at", metavar="DIR", type=output.PATH, help="Mount here, not at SOURCE's own path.")
@click.option(
    "--namespace", is_flag=True, help="Put the mount over SOURCE, so that every program is cached."
)
@click.option("--no-preload", is_flag=True, help="Leave LD_PRELOAD alone. Implies --namespace.")
@click.option("--summary", metavar="FILE", type=output.PATH, help="Write the summary as JSON.")
@mount_flags.option("quiet", None, "Print no summary.")
@mount_flags.shared_flags
def run(
    sources: tuple[str, ...],
    words: list[str],
    at: str | None,
    namespace: bool,
    no_preload: bool,
    summary: str | None,
    quiet: bool,
    **flags: Any,
) -> None:
    """Run COMMAND with each SOURCE cached at its own path. It needs no root.

    Input, output, signals and the exit status are the command's.

    \b
    Examples:
      cachefs run /nas/imagenet -- python train.py
      cachefs run /nas/data /nas/envs --cache-size 200G --summary cache.json -- ./job.sh
    """
    from cachefs.cli.job import session

    context, default = click.get_current_context(), click.core.ParameterSource.DEFAULT
    typed = [name for name in flags if context.get_parameter_source(name) != default]
    manner = namespace or no_preload, not no_preload
    session.run(session.Job(sources, words, at, summary, quiet, *manner, flags, typed))
