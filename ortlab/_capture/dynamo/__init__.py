"""How ortlab drives TorchDynamo. This folder and `_base/torch_internals` alone use private names of torch."""
