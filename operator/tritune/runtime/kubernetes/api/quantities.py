"""Amounts of resources, as Kubernetes writes and names them."""

from decimal import Decimal

from kubernetes.utils import parse_quantity


def amount_of(quantity: object) -> Decimal:
    amount: Decimal = parse_quantity(quantity)  # type: ignore[no-untyped-call]
    return amount


def full_name(resource: str) -> str:
    """A quota may leave `requests.` off some resources."""
    return f"requests.{resource}" if resource in ("cpu", "memory", "ephemeral-storage") else resource
