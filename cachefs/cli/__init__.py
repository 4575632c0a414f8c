"""The `cachefs` command. It owns arguments, default folders, output and exit codes.

`main.app` lists the commands. One that concerns a running mount asks its daemon through
`control.client`. `mount` and `run` (in job/) turn flags into a `Config` and start a keeper, which
starts `serve`. Slow imports stand inside functions, so that each command starts quickly.
"""
