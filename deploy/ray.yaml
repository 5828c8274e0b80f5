# serve deploy deploy/ray.yaml, on a cluster whose nodes have the bundle and FEWSTEP_API_KEY.
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: fewstep
    import_path: fewstep.server.ray:build
    # The options of `fewstep serve`, with underscores. Each replica takes one GPU.
    args:
      bundle: /bundle
      replicas: 2
