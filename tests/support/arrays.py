"""Stand-ins for tensors, with what the writers read of them, for tests that have no framework."""


class Array:
    """Like JAX's."""

    ndim = 0

    def __init__(self, number, shape=()):
        self.number = number
        self.shape = shape
        self.ndim = len(shape)

    def __float__(self):
        return float(self.number)


class Tensor(Array):
    """Like PyTorch's."""

    requires_grad = False
    _version = 3

    def __init__(self, number, shape=(), requires_grad=False):
        super().__init__(number, shape)
        self.requires_grad = requires_grad

    def detach(self):
        return Tensor(self.number, self.shape)


class InferenceTensor(Tensor):
    @property
    def _version(self):
        raise RuntimeError("Inference tensors do not track version counter.")


class BrokenTensor(Tensor):
    def detach(self):
        raise RuntimeError("the device is lost")
