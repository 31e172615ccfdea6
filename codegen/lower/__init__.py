"""From a schedule to scalar loops: placement, bounds, order, buffers and statements."""
