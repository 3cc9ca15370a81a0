# The chart's values on the test cluster, whose images are built here and never pulled.
image:
  repository: localhost/tritune-operator
  tag: test
defaults:
  serverImage: localhost/tritune-triton:test
prometheus:
  bundled:
    image: localhost/tritune-prometheus:test
