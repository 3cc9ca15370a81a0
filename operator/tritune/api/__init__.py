"""The resources as pydantic models. crds/ is generated from them, descriptions included."""

GROUP = "tritune.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
