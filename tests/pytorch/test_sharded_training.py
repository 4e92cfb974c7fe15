"""`MoE` with a mesh, and under PyTorch's data parallelism, against one process."""

import contextlib
import copy
import io
import os
import signal
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from examples import sharded_training as example
from tests.pytorch.quantized_reference import recorded_weights
from tests.pytorch.ranks import Ranks
from turnout.torch import MoE, cached_weights

RANKS = 4
EVERYTHING = {
    "score": "sigmoid",
    "router_bias": True,
    "selection_bias": True,
    "expert_bias": True,
    "shared_size": 8,
    "shared_gate": True,
    "balance_coeff": 0.5,
    "z_coeff": 0.1,
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    group = Ranks(RANKS, "cpu", tmp_path_factory.mktemp("ranks"))
    yield group
    group.close()


def small(seed=0, **options):
    torch.manual_seed(seed)
    return MoE(16, 8, 8, 2, **options)


def line():
    return init_device_mesh("cpu", (RANKS,), mesh_dim_names=("ep",))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))


def tokens(seed=1):
    """[rank, token, hidden], the same on every rank."""
    return torch.randn(RANKS, 12, 16, generator=torch.Generator().manual_seed(seed))


def gathered(tensors):
    return {
        name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in tensors.items()
    }


def gradients(model):
    return gathered({name: parameter.grad for name, parameter in model.named_parameters()})


def loss_of(layer, x):
    result = layer(x, full_output=True)
    return result.output.square().mean() + result.loss


def step(layer, optimizer, x):
    optimizer.zero_grad()
    loss_of(layer, x).backward()
    norm = nn.utils.clip_grad_norm_(layer.parameters(), 0.01)
    optimizer.step()
    layer.update_bias(0.05)
    return norm


def spread(layout, seed=0, **options):
    if layout == "line":
        return small(seed, mesh=line(), **options)
    mesh = square()
    by_columns = (lambda parameter: Shard(parameter.dim() - 1)) if layout == "square-by-columns" else None
    return fully_shard(
        small(seed, mesh=mesh["ep"], **options), mesh=mesh["dp"], shard_placement_fn=by_columns
    )


LAYOUTS = ["line", "square", "square-by-columns"]


def steps_beside_one_process(_, layout, mode):
    whole, layer = small(**EVERYTHING), spread(layout, mode=mode, **EVERYTHING)
    for name, parameter in layer.named_parameters():
        assert parameter.placements[-1] == (Shard(0) if name.startswith(("up_", "down_")) else Replicate())
    optimizers = [
        torch.optim.SGD(each.parameters(), lr=10, momentum=0.5, foreach=True) for each in (whole, layer)
    ]
    for x in map(tokens, range(3)):
        norm = step(whole, optimizers[0], x)
        assert norm > 0.01
        assert_close(step(layer, optimizers[1], x[dist.get_rank()]).full_tensor(), norm)
        assert_close(gradients(layer), gradients(whole), rtol=1e-4, atol=1e-8)
    assert_close(gathered(layer.state_dict()), whole.state_dict())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["ring", "all_to_all"])
def test_clipped_steps_are_those_of_one_process(ranks, layout, mode):
    ranks.run(steps_beside_one_process, layout, mode)


def compiled_gradients(_):
    whole, layer = small(**EVERYTHING), spread("line", **EVERYTHING)
    loss_of(whole, tokens()).backward()
    torch.compile(loss_of, fullgraph=True, backend="aot_eager")(layer, tokens()[dist.get_rank()]).backward()
    assert_close(gradients(layer), gradients(whole))


def test_a_layer_with_a_mesh_compiles_whole(ranks):
    ranks.run(compiled_gradients)


def initial_weights(_, layout):
    want = small(**EVERYTHING).state_dict()
    layer = spread(layout, device="meta", **EVERYTHING).to_empty(device="cpu")
    torch.manual_seed(0)
    layer.reset_parameters()
    assert_close(gathered(layer.state_dict()), want, rtol=0, atol=0)

    torch.manual_seed(dist.get_rank())
    layer.reset_parameters()
    return layer.router_weight.full_tensor().tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_initial_weights_from_the_meta_device_and_with_any_seeds(ranks, layout):
    first, *others = ranks.run(initial_weights, layout)
    assert others == [first] * 3


def losses_of_one_process(steps):
    torch.manual_seed(0)
    model = example.Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return {n: example.train_step(model, optimizer, example.batch(n)).item() for n in range(1, steps + 1)}


def test_training_resumes_on_other_layouts(ranks, tmp_path):
    losses = {}
    for expert_parallel, steps in [(2, 3), (4, 6), (1, 9)]:
        run = ranks.run(example.train, tmp_path, expert_parallel, steps, save_every=3)[0]
        assert list(run) == [steps - 2, steps - 1, steps]
        losses |= run
    want = losses_of_one_process(10)

    alone = example.Model()
    optimizer = torch.optim.AdamW(alone.parameters(), lr=1e-2)
    assert example.resume(tmp_path, alone, optimizer) == 9
    losses[10] = example.train_step(alone, optimizer, example.batch(10)).item()
    assert losses == pytest.approx(want, rel=1e-5)


def command_line(_, folder):
    with (
        mock.patch("sys.argv", ["train", str(folder), "--steps=2", "--save-every=1"]),
        mock.patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1000"),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        example.main()
    return printed.getvalue()


def test_the_examples_command_line(ranks, tmp_path):
    printed = ranks.run(command_line, tmp_path)[0].split()
    assert [float(loss) for loss in printed[3::4]] == pytest.approx(
        [*losses_of_one_process(2).values()], abs=1e-4
    )


def beside_fsdp_on_one_dimension(_):
    mesh = line()
    torch.manual_seed(0)
    model = example.Model(mesh)
    fully_shard(model, mesh=mesh, ignored_params=set(model.moe.parameters()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=True)
    own = [example.batch(n).chunk(RANKS)[dist.get_rank()] for n in (1, 2, 3)]
    return [example.train_step(model, optimizer, x).item() for x in own]


def test_a_model_on_one_dimension(ranks):
    losses = torch.tensor(ranks.run(beside_fsdp_on_one_dimension)).mean(0)
    assert losses.tolist() == pytest.approx(list(losses_of_one_process(3).values()), rel=1e-5)


def from_a_group_to_a_mesh(_, folder):
    with pytest.warns(UserWarning, match="mesh="):
        dcp.save(small(group=dist.group.WORLD, **EVERYTHING).state_dict(), checkpoint_id=folder)
    layer = spread("square", 1, **EVERYTHING)
    dcp.load(layer.state_dict(), checkpoint_id=folder)
    assert_close(gathered(layer.state_dict()), small(**EVERYTHING).state_dict(), rtol=0, atol=0)


def test_a_groups_checkpoint_loads_on_a_mesh(ranks, tmp_path):
    ranks.run(from_a_group_to_a_mesh, tmp_path)


def die_while_saving(device, folder):
    def die(descriptor):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch("os.fsync", die if dist.get_rank() == 2 else os.fsync):
        try:
            example.train(device, folder, 2, steps=4, save_every=2)
        finally:
            os._exit(1)  # As under a launcher. The others would wait for a rank that has given up.


def test_a_rank_that_is_killed_while_saving_leaves_the_last_checkpoint_whole(ranks, tmp_path):
    ranks.run(example.train, tmp_path, 2, steps=2, save_every=2)
    with pytest.raises(RuntimeError, match="a rank died"):
        ranks.run(die_while_saving, tmp_path)
    assert 100 in [file.stat().st_size for file in (tmp_path / "4").iterdir()]
    losses = ranks.run(example.train, tmp_path, 4, steps=4, save_every=2)[0]
    losses |= ranks.run(example.train, tmp_path, 2, steps=5, save_every=2)[0]
    want = losses_of_one_process(5)
    assert losses == pytest.approx({n: want[n] for n in (3, 4, 5)}, rel=1e-5)


def moments_through_a_checkpoint(_, folder):
    layers = [spread("line", seed, **EVERYTHING) for seed in range(2)]
    optimizers = [torch.optim.AdamW(layer.parameters()) for layer in layers]
    step(layers[0], optimizers[0], tokens()[dist.get_rank()])
    saved, loaded = (dict(enumerate(get_state_dict(*pair))) for pair in zip(layers, optimizers, strict=True))
    dcp.save(saved, checkpoint_id=folder)
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(layers[1], optimizers[1], model_state_dict=loaded[0], optim_state_dict=loaded[1])
    want, got = (
        each.state[layer.up_weight]["exp_avg"] for layer, each in zip(layers, optimizers, strict=True)
    )
    assert torch.equal(got.to_local(), want.to_local())
    return got.to_local().sum().item()


def test_each_rank_resumes_with_its_own_moments(ranks, tmp_path):
    assert len(set(ranks.run(moments_through_a_checkpoint, tmp_path))) == RANKS


def states_of_every_kind(_):
    want = small(**EVERYTHING).state_dict()
    plain = small(group=dist.group.WORLD, **EVERYTHING)
    with pytest.warns(UserWarning, match="mesh="):
        by_group = plain.state_dict()
    by_mesh = spread("line", **EVERYTHING).state_dict()
    for assign in (False, True):
        for state in (want, by_group, plain.state_dict(keep_vars=True), by_mesh):
            layer = spread("line", 1, **EVERYTHING)
            layer.load_state_dict(state, assign=assign)
            assert_close(gathered(layer.state_dict()), want, rtol=0, atol=0)
    for layout in LAYOUTS[1:]:
        for state in (want, spread(layout, **EVERYTHING).state_dict()):
            layer = spread(layout, 1, **EVERYTHING)
            layer.load_state_dict(state)
            assert_close(gathered(layer.state_dict()), want, rtol=0, atol=0)
    other = small(1, group=dist.group.WORLD, **EVERYTHING)
    other.load_state_dict(by_mesh)
    assert all(map(torch.equal, other.parameters(), plain.parameters()))
    with pytest.raises(RuntimeError, match="size mismatch for up_weight"):
        layer.load_state_dict(want | {"up_weight": want["up_weight"][:3]})


def test_states_go_between_a_group_a_mesh_and_one_process(ranks):
    ranks.run(states_of_every_kind)


def fully_shard_alone(_, ran_forward):
    whole, saved = small(), fully_shard(small(), mesh=line())
    layer = fully_shard(small(1), mesh=saved.up_weight.device_mesh)
    if ran_forward:  # Leaves the parameters gathered.
        with torch.no_grad():
            layer(tokens())
    layer.load_state_dict(saved.state_dict())
    layer.load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):  # Its tensors have the shapes of the shards.
        layer.load_state_dict(MoE(16, 8, 8 // RANKS, 2).state_dict())
    assert_close(gathered(layer.state_dict()), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("ran_forward", [False, True])
def test_a_layer_under_fully_shard_loads_its_own_state(ranks, ran_forward):
    ranks.run(fully_shard_alone, ran_forward)


def bias_under_fully_shard(_):
    whole, layer = small(selection_bias=True), fully_shard(small(selection_bias=True), mesh=line())
    whole(tokens())
    layer(tokens()[dist.get_rank()])
    for each in (whole, layer):
        each.update_bias()
    assert torch.equal(layer.selection_bias, whole.selection_bias)


def test_the_bias_follows_the_load_of_all_ranks_under_fully_shard(ranks):
    ranks.run(bias_under_fully_shard)


class Residual(nn.Module):
    def __init__(self, moe):
        super().__init__()
        self.moe = moe

    def forward(self, x):
        y = self.moe(x)
        y += x
        return y.square().mean()


def output_changed_in_place(_, with_mesh, shape, shared_size):
    whole = Residual(small(shared_size=shared_size))
    mesh = square()
    model = Residual(small(shared_size=shared_size, mesh=mesh["ep"] if with_mesh else None))
    fully_shard(model.moe, mesh=mesh["dp"] if with_mesh else mesh)
    fully_shard(model, mesh=mesh)
    whole(tokens()).backward()
    with warnings.catch_warnings(action="error"):
        model(tokens()[dist.get_rank()].view(shape)).backward()
    assert_close(gradients(model), gradients(whole))


@pytest.mark.parametrize("with_mesh", [False, True])
@pytest.mark.parametrize(("shape", "shared_size"), [((12, 16), 0), ((3, 4, 16), 0), ((3, 4, 16), 8)])
def test_the_output_may_be_changed_in_place_under_fully_shard(ranks, with_mesh, shape, shared_size):
    ranks.run(output_changed_in_place, with_mesh, shape, shared_size)


def fsdp1(model, **options):
    return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def wrap_over_the_same_ranks(_):
    wrappers = [lambda model: fully_shard(model, mesh=line()), DistributedDataParallel, fsdp1]
    for wrap in wrappers:
        for group in (dist.group.WORLD, square().get_group("ep")):
            layer = small(group=group)
            for model in (copy.deepcopy(layer), Residual(layer)):
                with pytest.raises(ValueError, match=r"hold different experts.*mesh="):
                    wrap(model)
    layer = small(group=dist.group.WORLD)
    own = layer.up_weight.clone()
    for model in (layer, spread("line")):
        with pytest.raises(ValueError, match="hold different experts"):
            DistributedDataParallel(model)
    assert torch.equal(layer.up_weight, own)
    for other in (line(), square()):
        with pytest.raises((ValueError, RuntimeError, AssertionError), match=r"different experts|[Mm]esh"):
            fully_shard(spread("line"), mesh=other)


def test_data_parallelism_over_the_experts_own_ranks_is_refused(ranks):
    ranks.run(wrap_over_the_same_ranks)


def wrap_around_the_experts(_):
    mesh, x = square(), tokens()[dist.get_rank()]
    want = small()(x)

    def ddp_without_experts(layer):
        layer._ddp_params_and_buffers_to_ignore = ["up_weight", "down_weight"]
        return DistributedDataParallel(layer)

    for wrap in [
        ddp_without_experts,
        lambda layer: DistributedDataParallel(layer, process_group=mesh.get_group("dp")),
        lambda layer: fsdp1(layer, process_group=mesh.get_group("dp")),
        lambda layer: fully_shard(layer, mesh=line(), ignored_params={layer.up_weight, layer.down_weight}),
        lambda layer: fully_shard(layer, mesh=mesh["dp"]),
    ]:
        model = wrap(small(group=mesh.get_group("ep")))
        assert_close(model(x), want)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="mesh="):
        model.state_dict()


def test_data_parallelism_over_other_ranks_or_other_parameters_works(ranks):
    ranks.run(wrap_around_the_experts)


def copies(_):
    x = tokens()[dist.get_rank()]
    for layer in (small(group=dist.group.WORLD), spread("line")):
        twin, want = copy.deepcopy(layer), layer(x)
        nn.init.zeros_(layer.up_weight)
        assert torch.equal(twin(x), want)


def test_a_spread_layer_can_be_copied(ranks):
    ranks.run(copies)


def bias_under_fsdp1(_, start, moved):
    layer = small(selection_bias=True)
    if moved:  # As `device_id` moves a buffer, before `sync_module_states` writes rank 0's values to it.
        layer.selection_bias.data = layer.selection_bias.clone()
    layer.selection_bias.fill_(start)
    half = fsdp.MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
    model = fsdp1(layer, mixed_precision=half)
    for _ in range(10):
        model(tokens()[0], ids=torch.tensor([0, 1]).expand(12, 2)).sum().backward()
        layer.update_bias(1e-3, group=dist.group.WORLD)
    want = torch.tensor([start - 0.01] * 2 + [start + 0.01] * 6)
    assert_close(layer.selection_bias, want)
    assert_close(model.state_dict()["selection_bias"], want)


@pytest.mark.parametrize(("start", "moved"), [(1.0, False), (1.003, False), (1.003, True)])
def test_the_bias_stays_float32_under_fsdp1(ranks, start, moved):
    ranks.run(bias_under_fsdp1, start, moved)


def mixed_precision(_):
    layer = spread("line", router_dtype=torch.float32).bfloat16()
    whole = small(router_dtype=torch.float32).bfloat16()
    assert_close(gathered(layer.state_dict()), whole.state_dict(), rtol=0, atol=0)

    mesh = square()
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    layer = fully_shard(small(mesh=mesh["ep"]), mesh=mesh["dp"], mp_policy=policy)
    whole = small().bfloat16()
    loss_of(layer, tokens()[dist.get_rank()]).backward()
    loss_of(whole, tokens().bfloat16()).backward()
    for got, want in zip(gradients(layer).values(), gradients(whole).values(), strict=True):
        assert (got - want).norm() < 2**-6 * want.norm()


def test_mixed_precision(ranks):
    ranks.run(mixed_precision)


def bad_meshes(_):
    for options, error, message in [
        ({"mesh": square()}, ValueError, "mesh must have one dimension"),
        ({"mesh": dist.group.WORLD}, TypeError, "mesh must be a DeviceMesh, got ProcessGroup"),
        ({"mesh": line(), "group": dist.group.WORLD}, ValueError, "at most one of group and mesh"),
        ({"mesh": line(), "use_main_grad": True}, ValueError, "needs group=, got mesh="),
    ]:
        with pytest.raises(error, match=message):
            small(**options)
    with pytest.raises(RuntimeError, match="FSDP2 has not gathered router_weight"):
        spread("square").forward(tokens())


def test_bad_meshes(ranks):
    ranks.run(bad_meshes)


def microbatches_in_cached_weights(_, reshards):
    torch.manual_seed(0)
    model = nn.Sequential(*(MoE(16, 16, 4, 2, recipe="fp8_block", dtype=torch.bfloat16) for _ in range(4)))
    for module in (*model, model):
        fully_shard(module, mesh=line(), reshard_after_forward=reshards)
    model.set_reshard_after_backward(reshards)
    x = tokens()[dist.get_rank()].bfloat16().requires_grad_()
    model(x).sum().backward()
    want = x.grad
    with recorded_weights() as made, cached_weights():
        for _ in range(3):
            x.grad, y = None, model(x)
            assert sum(codes() is not None for codes in made) == (2 if reshards else 8)
            y.sum().backward()
            assert torch.equal(x.grad, want)
    assert reshards or len(made) == 8


@pytest.mark.parametrize("reshards", [True, False])
def test_cached_weights_go_when_fsdp_frees_theirs(ranks, reshards):
    ranks.run(microbatches_in_cached_weights, reshards)
