"""PyTorch has no argument for encryption, so the back end takes the variable."""

import os


def test_the_variable_at_one_rank_encrypts_every_group(start, nodes):
    def rank(rank, init):
        import torch
        import torch.distributed as dist

        import ranklink.torch

        os.environ["RANKLINK_ENCRYPT"] = str(rank)
        init()
        total = torch.ones(1000)
        dist.all_reduce(total, group=dist.new_group([0, 1]))
        defaults = ranklink.torch.group()._member.channels.defaults
        return total[-1].item(), defaults[1 - rank].info.encrypted

    assert [tuple(each) for each in start(rank, on=nodes).results()] == [(2, True)] * 2
