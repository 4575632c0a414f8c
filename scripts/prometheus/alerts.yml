# Prometheus alert rules for `cachefs mount --metrics`. They take the scrape job to be named cachefs.
groups:
  - name: cachefs
    rules:
      - alert: CachefsDaemonDown
        expr: cachefs_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The daemon of {{ $labels.mountpoint }} on {{ $labels.instance }} is dead or stuck"
      - alert: CachefsMetricsDown
        expr: up{job="cachefs"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No cachefs mount answers on {{ $labels.instance }}"
      - alert: CachefsRestarting
        expr: increase(cachefs_restarts_total[1h]) >= 2
        labels: {severity: warning}
        annotations:
          summary: "The daemon of {{ $labels.mountpoint }} on {{ $labels.instance }} keeps dying"
      - alert: CachefsSourceDown
        expr: cachefs_source_problem == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The source of {{ $labels.mountpoint }} does not answer {{ $labels.instance }}"
      - alert: CachefsSourceSlow
        expr: histogram_quantile(0.9, rate(cachefs_source_call_seconds_bucket[10m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One in ten calls on the source of {{ $labels.mountpoint }} takes over 1 s"
      - alert: CachefsCacheDiskFailing
        expr: cachefs_cache_is_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.mountpoint }} on {{ $labels.instance }} cannot cache"
      # The second half of these two is for errors that came before the first scrape.
      - alert: CachefsFailingJobs
        expr: >
          increase(cachefs_own_errors_total[10m]) > 0
          or cachefs_own_errors_total > 0 and cachefs_restarts_total == 0
          and time() - cachefs_start_time_seconds < 600
        labels: {severity: critical}
        annotations:
          summary: "Jobs on {{ $labels.mountpoint }} on {{ $labels.instance }} get errors from cachefs"
      - alert: CachefsSourceErrors
        expr: >
          increase(cachefs_errors_total{errno=~"EIO|ENOSPC|EDQUOT"}[10m]) > 0
          or cachefs_errors_total{errno=~"EIO|ENOSPC|EDQUOT"} > 0
          and ignoring (errno) time() - cachefs_start_time_seconds < 600
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.mountpoint }} on {{ $labels.instance }} get {{ $labels.errno }}"
