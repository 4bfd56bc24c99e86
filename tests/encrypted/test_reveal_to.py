import pytest
import torch

import hushtorch as sy


@pytest.mark.parametrize("place", [0, 1, 2], ids=["leader", "other holder", "dealer"])
@pytest.mark.parametrize("protocol", ["tree", "fss"])
def test_it_gives_a_pointer_to_the_plain_values(workers, place, protocol):
    x, recipient = torch.randn(3, 4, dtype=torch.float64), workers[place]
    secret = x.share(*workers[:2], crypto_provider=workers[2], protocol=protocol)
    for compute in [lambda v: (v * v).t()[1:], lambda v: v > 0, torch.argmax, torch.ones_like]:
        pointer = compute(secret).reveal_to(recipient)
        assert pointer.location == recipient
        torch.testing.assert_close(pointer.get(), compute(x), atol=1e-5, rtol=0)


def test_the_values_pass_the_script_by(ann, ben, dee):
    secret = torch.randn(10_000).share(ann, ben, crypto_provider=dee)
    with sy.traffic() as spent:
        pointer = sy.reveal_to(secret, dee.id)
    assert spent.coordinator_bytes < 1000 and spent.bytes > 2 * 8 * 10_000
    assert torch.equal(pointer.get(), secret.decrypt())


def test_the_script_can_be_the_recipient(ann, ben):
    pointer = torch.arange(3).share(ann, ben).reveal_to(sy.local_worker)
    assert pointer.get().tolist() == [0, 1, 2]


def test_a_lost_share_is_an_error_and_leaves_nothing(ann, ben, dee):
    secret = torch.ones(3).share(ann, ben, crypto_provider=dee)
    ben.clear_objects()
    for recipient in (ann, ben, dee):
        with pytest.raises(sy.WorkerError, match="no longer has its share"):
            secret.reveal_to(recipient)
    assert [each.object_count() for each in (ann, ben, dee)] == [1, 0, 0]


def test_it_needs_a_shared_tensor(ann):
    with pytest.raises(sy.PlacementError, match="needs a shared tensor"):
        sy.reveal_to(torch.ones(2).send(ann), ann)
