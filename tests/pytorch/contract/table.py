"""Every public operation, with a builder of arguments and a float64 reference."""

import pytest

from tests.pytorch.contract import batched, products, quant, quantized_products, router, rows

OPERATIONS = {
    operation.name: operation
    for part in (router, rows, products, quant, quantized_products, batched)
    for operation in part.OPERATIONS
}


def each_operation(covers=lambda operation: True):
    """Runs a test for each operation that its rule covers."""
    chosen = {name: operation for name, operation in OPERATIONS.items() if covers(operation)}
    return pytest.mark.parametrize("operation", chosen.values(), ids=chosen)
