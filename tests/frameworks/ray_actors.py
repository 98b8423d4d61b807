"""What test_ray.py runs."""

import pytest
import torch

from tests.library.torch.weights.models import state
from tests.tools import local_ray
from tests.tools.daemons import eventually

ray = local_ray.start(object_store_memory=100 << 20)

import ranklink.weights.ray  # noqa: E402

ranklink.weights.ray.register()


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Actor:
    @ray.method(tensor_transport="ranklink")
    def weights(self, version):
        return state(version, 1 << 20)

    def load(self, weights, version):
        torch.testing.assert_close(weights, state(version, 1 << 20), rtol=0, atol=0)
        return [member.job.name for member in ranklink._lifecycle.leave.members()]

    def held(self):
        from ray.experimental.rdt.util import get_tensor_transport_manager

        return len(get_tensor_transport_manager("RANKLINK")._source.objects)


trainer, worker = Actor.remote(), Actor.remote()
for version in range(3):
    (job,) = ray.get(worker.load.remote(trainer.weights.remote(version), version))
    assert job.startswith("weights/ray-")
eventually(lambda: ray.get(trainer.held.remote()) == 0)

lost = trainer.weights.remote(3)
torch.testing.assert_close(ray.get(lost), state(3, 1 << 20), rtol=0, atol=0)
ray.kill(trainer)
with pytest.raises(ray.exceptions.RayError):
    ray.get(trainer.held.remote())
with pytest.raises(ray.exceptions.RayError):
    ray.get(worker.load.remote(lost, 3), timeout=60)
(other,) = ray.get(worker.load.remote((trainer := Actor.remote()).weights.remote(4), 4))
assert other != job
print("every check has passed")
