import functools
import math
from argparse import Namespace

import pytest
import torch
from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_REGISTRY

from cas_lstm_plugins import UserError
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.corpora.grammars.cfl import find_language
from cas_lstm_plugins.models import transformer_layers
from cas_lstm_plugins.models.streaming import Memory
from cas_lstm_plugins.nn import StackAttention
from cas_lstm_plugins.ops import nondeterministic_stack, superposition_stack
from cas_lstm_plugins.plugin.calls import dictionary
from cas_lstm_plugins.text.vocabularies.subwords import BOS, EOS, PAD, UNK

STACKS = ("none", "superposition", "nondeterministic")
every_stack = pytest.mark.parametrize("stack", STACKS)
BOUNDS = {"stack_window": 4, "stack_depth": 2}
with_and_without_bounds = pytest.mark.parametrize("bounds", [{}, BOUNDS], ids=["unbounded", "bounded"])


@pytest.fixture
def build(build):
    return lambda arch, symbols=20, **options: build(arch, symbols, **options).eval()


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def sentences(*lengths, left=False, start=()):
    rows = [[*start, *torch.randint(4, 24, (length,)).tolist()] for length in lengths]
    pads = [[PAD] * (max(lengths) - length) for length in lengths]
    return torch.tensor([pad + row if left else row + pad for row, pad in zip(rows, pads, strict=True)])


@pytest.mark.parametrize(
    ("grammar", "recurrent", "transformers"),
    [
        ("marked-reversal", (42004, 41402, 31138), (43044, 40964, 33273)),
        ("unmarked-reversal", (41503, 40936, 30817), (42979, 40899, 33216)),
        ("padded-reversal", (41503, 40936, 41482), (42979, 40899, 36576)),
        ("dyck", (42505, 41868, 31459), (43109, 41029, 33330)),
        ("hardest-cfl", (44008, 43266, 43087), (43304, 41224, 36861)),
    ],
)
def test_the_papers_sizes_for_context_free_tasks(build, grammar, recurrent, transformers):
    symbols = len(find_language(grammar).alphabet)
    for stack, rnn, transformer in zip(STACKS, recurrent, transformers, strict=True):
        options = {"stack": stack, **ARCHITECTURES["stack_rnn_lm_cfl"].by_grammar.get(grammar, {})}
        # fairseq has four special symbols. The paper has an output row for one, and an input row for one or none.
        model = build("stack_rnn_lm_cfl", symbols, **options)
        units = model.decoder.config.hidden_size
        assert size(model) - 4 * 4 * units - 3 * (units + 1) == rnn
        model = build("stack_transformer_lm_cfl", symbols, **options)
        assert size(model) - 3 * (2 * model.config.embed_dim + 1) == transformer


@pytest.mark.parametrize(
    ("arch", "width", "counts"),
    [
        ("stack_transformer_lm_ptb", 256, [count - 2 * 256 for count in (3_949_824, 3_949_056, 3_760_650)]),
        ("stack_transformer_europarl_160", 160, (3_610_240, 3_507_520, 3_480_650)),
        ("stack_transformer_europarl_240", 240, (8_103_360, 7_872_480, 7_755_370)),
        ("stack_transformer_europarl_360", 360, (18_203_040, 17_683_920, 17_335_450)),
    ],
)
def test_the_papers_sizes_for_natural_language(build, arch, width, counts):
    assert [size(build(arch, stack=stack)) - 24 * width for stack in STACKS] == list(counts)


def test_the_papers_initialisation(build):
    model = build("stack_transformer_lm_ptb")
    for name, parameter in model.named_parameters():
        largest, stack_layer = parameter.abs().max().item(), ".layers.2." in name
        if "layer_norm" in name:
            assert (parameter == name.endswith("weight")).all()
        elif stack_layer and name.endswith("bias"):
            assert largest == 0
        elif stack_layer and name.endswith("weight"):
            gain = math.sqrt(2) if "fc1" in name else 1
            assert largest == pytest.approx(gain * math.sqrt(6 / sum(parameter.shape)), rel=0.01)
        else:
            assert 0.005 < largest <= 0.01


@every_stack
@torch.no_grad()
def test_the_language_model_is_the_papers_transformer(build, stack):
    decoder = build("stack_transformer_lm_cfl", stack=stack).double().decoder
    tokens, width = sentences(9, 9, start=[EOS]), decoder.embed_tokens.embedding_dim
    x = decoder.embed_tokens.weight[torch.cat([torch.full((2, 1), BOS), tokens[:, 1:]], 1)] * math.sqrt(width)
    for position in range(10):
        for unit in range(width):
            x[:, position, unit] += (math.cos if unit % 2 else math.sin)(position / 10000 ** (unit // 2 * 2 / width))
    for number, layer in enumerate(decoder.layers, 1):
        normed, own = layer.self_attn_layer_norm(x), layer.self_attn
        if number == 3 and stack != "none":
            x = x + own.stack(normed)
        else:
            q, k, v = (p(normed).unflatten(2, (4, -1)).transpose(1, 2) for p in (own.q_proj, own.k_proj, own.v_proj))
            read = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + own.out_proj(read.transpose(1, 2).flatten(2))
        x = x + layer.fc2(layer.fc1(layer.final_layer_norm(x)).relu())
    expected = decoder.output_projection(decoder.layer_norm(x))
    expected[..., [BOS, PAD]] = -torch.inf
    torch.testing.assert_close(decoder.logits(decoder(tokens)), expected)


@every_stack
@with_and_without_bounds
def test_the_recurrent_model_is_the_papers_with_its_gradients(build, stack, bounds):
    decoder = build("stack_rnn_lm_cfl", stack=stack, init_range=0.5, **bounds).double().decoder
    tokens, weights = sentences(6, 6, start=[EOS]), decoder.lstm.layers[0]
    h = c = torch.zeros(2, decoder.config.hidden_size, dtype=torch.float64)
    reading = h.new_zeros(2, len(weights.input_weight) - 24)
    if stack == "nondeterministic":
        reading[:, :5] = decoder.bottom.sigmoid()
    hidden = [h]
    for token in tokens.t()[1:]:
        x = torch.cat([torch.eye(24)[token], reading], 1)
        i, f, u, o = (x @ weights.input_weight + h @ weights.hidden_weight + weights.bias).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * u.tanh()
        hidden.append(h := o.sigmoid() * c.tanh())
        if stack != "none":
            past = torch.stack(hidden[1:], 1)
            actions, values = decoder.actions(past), decoder.values(past).sigmoid()
            if stack == "superposition":
                readings = superposition_stack(
                    actions.softmax(2), values, depth=bounds.get("stack_depth"), backend="reference"
                )
            else:
                actions = actions.unflatten(2, (2, 3, 14))
                readings = nondeterministic_stack(
                    actions, values, decoder.bottom.sigmoid(), window=bounds.get("stack_window"), backend="reference"
                )
            reading = readings[:, -1].flatten(1)
    results = [
        (logits, *torch.autograd.grad(logits.sin().sum(), list(decoder.parameters())))
        for logits in (decoder.logits(decoder(tokens))[..., EOS:], decoder.output(torch.stack(hidden, 1))[..., EOS:])
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("arch", ["stack_transformer_lm_cfl", "stack_rnn_lm_cfl"])
@pytest.mark.parametrize("closed", [False, True])
def test_only_symbols_that_can_occur_have_probability(build, arch, closed):
    logits = build(arch, closed_vocabulary=closed)(sentences(3, 1, start=[EOS]))
    assert logits.isinf().all(1).all(0).nonzero().flatten().tolist() == [BOS, PAD, UNK][: 2 + closed]
    assert logits[..., 4:].isfinite().all()


@every_stack
@pytest.mark.parametrize("left", [False, True])
def test_a_translation_does_not_depend_on_padding_and_every_parameter_learns(build, stack, left):
    model = build("stack_transformer_tiny", stack=stack, stack_layers="all", stack_heads=2)
    source, target = sentences(7, 3, 5, left=left), sentences(4, 6, 2, start=[EOS])
    together = model(source, target)
    for own_source, own_target, logits in zip(source, target, together, strict=True):
        alone = model(own_source[own_source != PAD][None], own_target[own_target != PAD][None])
        torch.testing.assert_close(logits[own_target != PAD], alone[0], atol=1e-4, rtol=1e-4)
    together.sin().sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["encoder.layers.2", "decoder.layers.2"]),
        ({"stack": "none"}, []),
        ({"stack_layers": "5,1", "encoder_stack_layers": "none"}, ["decoder.layers.0", "decoder.layers.4"]),
        (
            {"encoder_layers": 2, "encoder_stack_layers": "all"},
            ["encoder.layers.0", "encoder.layers.1", "decoder.layers.2"],
        ),
    ],
)
def test_stacks_go_in_the_chosen_layers(build, options, expected):
    modules = build("stack_transformer_europarl_160", **options).named_modules()
    assert [name.split(".self_attn")[0] for name, module in modules if isinstance(module, StackAttention)] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stack_layers": "3"}, "layers 1 to 2"),
        ({"decoder_stack_layers": "0"}, "--decoder-stack-layers is '0'"),
        ({"stack": "nondet"}, "nondeterministic"),
        ({"embed_dim": 30}, "multiple of --attention-heads"),
        ({"stack_value_dim": 0}, "at least 1"),
        ({"stack_window": 0}, "--stack-window is 0"),
        ({"stack_depth": 8}, "no --stack-depth. Give --stack-window 8"),
        ({"stack": "superposition", "stack_window": 8}, "no --stack-window. Give --stack-depth 8"),
    ],
)
def test_bad_options_are_named(build, options, message):
    with pytest.raises(UserError, match=message):
        build("stack_transformer_tiny", **options)


@pytest.mark.parametrize("arch", ["stack_transformer_lm_tiny", "stack_rnn_lm_cfl"])
def test_half_precision_models_run(build, arch):
    model, tokens = build(arch), sentences(8, 5, start=[EOS])
    expected = model(tokens)[..., EOS:]
    assert (model.bfloat16()(tokens)[..., EOS:] - expected).norm() < 0.05 * expected.norm()


def test_dropout_acts_in_training_alone(build):
    model, tokens = build("stack_transformer_lm_tiny"), sentences(8, start=[EOS])
    assert torch.equal(model(tokens), model(tokens))
    assert not torch.equal(model.train()(tokens), model(tokens))


@pytest.mark.parametrize("arch", [name for name in ARCHITECTURES if name.startswith("stack_")])
def test_a_bound_reaches_every_architecture_and_raises_its_length_limit(build, arch):
    sizes = {"embed_dim": 8, "ffn_dim": 8, "hidden_size": 8}
    for stack, bound in (("nondeterministic", 4), ("superposition", 2)):
        model = build(arch, stack=stack, **sizes, **BOUNDS)
        assert {module.bound for module in model.modules() if hasattr(module, "bound")} == {bound}
        assert model.max_length > 8192
    assert build(arch, length_limit=99, **sizes, **BOUNDS).max_length == 99


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_attention_in_blocks_equals_attention_at_once(build, dropout, monkeypatch):
    model = build("stack_transformer_tiny", stack="none", dropout=0.0, attention_dropout=dropout).double().train()
    source = sentences(11, 6, left=True)
    target = sentences(9, 4, start=[EOS])

    def run():
        logits = model(source, target)[target != PAD]
        return logits, *torch.autograd.grad(logits.sin().sum(), list(model.parameters()))

    at_once = run()
    monkeypatch.setattr(transformer_layers, "_MOST_QUERIES_AT_ONCE", 5)
    monkeypatch.setattr(transformer_layers, "_BLOCK", 4)
    if dropout:  # the masks differ, so compare with blocks that keep theirs for the backward pass
        with monkeypatch.context() as patch, torch.random.fork_rng():
            patch.setattr(
                transformer_layers, "checkpoint", lambda attend, *arguments, use_reentrant: attend(*arguments)
            )
            at_once = run()
    torch.testing.assert_close(run(), at_once)


def fairseqs_transformer(ours):
    """The stock model with the same weights. Its own sinusoids are in another order, so it gets ours as a table."""
    config = ours.config
    args = Namespace(
        **{
            f"{side}_{name}": value
            for side in ("encoder", "decoder")
            for name, value in (
                ("embed_dim", config.embed_dim),
                ("ffn_embed_dim", config.ffn_dim),
                ("attention_heads", config.attention_heads),
                ("layers", getattr(config, f"{side}_layers")),
                ("normalize_before", True),
                ("learned_pos", True),
            )
        },
        share_all_embeddings=True,
    )
    ARCH_CONFIG_REGISTRY["transformer"](args)
    symbols = dictionary(range(24))
    theirs = ARCH_MODEL_REGISTRY["transformer"].build_model(
        args, Namespace(source_dictionary=symbols, target_dictionary=symbols)
    )
    angles = (torch.arange(1026.0).double()[:, None] - 2) / 10000 ** (
        torch.arange(0, config.embed_dim, 2).double() / config.embed_dim
    )
    table = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)  # fairseq counts positions from 2
    tables = {f"{side}.embed_positions.weight": table for side in ("encoder", "decoder")}
    theirs.double().load_state_dict(ours.state_dict() | tables)
    return theirs.eval()


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@pytest.mark.parametrize("training", [False, True], ids=["fused", "with fast dropout"])
def test_without_a_stack_it_is_fairseqs_transformer(build, left, training, monkeypatch):
    ours = build("stack_transformer_tiny", stack="none", dropout=0.0, attention_dropout=0.3, init_range=0.3).double()
    theirs = fairseqs_transformer(ours)
    source = sentences(11, 6, left=left)
    target = sentences(9, 4, start=[BOS])
    dropped_from = []

    def drop_nothing(x, rate, training):
        if rate:
            dropped_from.append(x)
        return x

    monkeypatch.setattr(transformer_layers, "dropout", drop_nothing)
    features, attention = ours.train(training).decoder.attend(target, ours.encoder(source))
    expected_logits, extra = theirs(source, None, target)
    real = target != PAD
    logits = ours.decoder.logits(features)[real]
    close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)  # fairseq has a float32 softmax
    close((logits, attention[real]), (expected_logits[real], extra["attn"][0][real]))
    their_weights = [weight for name, weight in theirs.named_parameters() if "positions" not in name]
    close(
        torch.autograd.grad(logits.sin().mean(), list(ours.parameters())),
        torch.autograd.grad(expected_logits[real].sin().mean(), their_weights),
    )
    assert len(dropped_from) == 6 * training  # the weights of each attention


@every_stack
def test_windows_of_a_stream_equal_the_whole_and_a_zeroed_row_starts_afresh(build, stack):
    decoder = build("stack_rnn_lm_stream", stack=stack, hidden_size=8, init_range=1.0, **BOUNDS).double().decoder
    tokens = sentences(13, 13, start=[EOS])
    memory = Memory(decoder.zero_states(2))
    windows = [decoder(window, memory=memory) for window in tokens[:, :11].split([3, 1, 7], dim=1)]
    torch.testing.assert_close(torch.cat(windows, dim=1), decoder(tokens[:, :11]))
    assert not memory.states.requires_grad and memory.states.shape == decoder.zero_states(2).shape
    memory.states[1] = 0
    last = decoder(tokens[:, 11:], memory=memory)
    torch.testing.assert_close(last, torch.cat([decoder(tokens[:1])[:, 11:], decoder(tokens[1:, 11:])]))
    decoder.logits(last)[..., EOS:].sin().sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in decoder.parameters())


def test_a_stream_needs_a_bounded_stack(build):
    with pytest.raises(UserError, match="Add --stack-depth"):
        build("stack_rnn_lm_cfl", stack="superposition", carry_state=True)


@every_stack
@torch.no_grad()
def test_shortcuts_give_the_same_features_fused_and_step_by_step(build, stack):
    decoder = build("stack_rnn_lm_reversal", stack=stack, shortcut_gain=2.0).double().decoder
    for parameter in decoder.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.2)  # some start at zero
    tokens = sentences(6, 6, start=[EOS])
    state = decoder.stepper(2).start(2, None)
    torch.testing.assert_close(torch.stack([state.step(column) for column in tokens.unbind(1)], dim=1), decoder(tokens))


@pytest.mark.parametrize(("states", "phases"), [(2, ["push", "pop"]), (3, ["push", "replace", "pop"])])
def test_the_phase_bias_favours_one_action_for_each_state_in_turn(build, states, phases):
    actions = build("stack_rnn_lm_reversal", stack_states=states, stack_symbols=2).decoder.actions
    push, replace, pop = actions.bias.view(states, 2, -1).split([2 * states, 2 * states, states], dim=2)
    favoured = {
        (name, before, choice // choices_per_state)
        for name, log_weights, choices_per_state in (("push", push, 2), ("replace", replace, 2), ("pop", pop, 1))
        for before, _, choice in (log_weights > -4).nonzero().tolist()
    }
    assert favoured == {(name, before, after) for after, name in enumerate(phases) for before in range(after + 1)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shortcut_gain": -1.0}, "--shortcut-gain is -1.0"),
        ({"phase_bias": math.nan}, "--phase-bias is nan"),
        ({"stack_states": 1}, "--stack-states 2, or --phase-bias 0"),
    ],
)
def test_bad_options_of_the_recurrent_model_are_named(build, options, message):
    with pytest.raises(UserError, match=message):
        build("stack_rnn_lm_reversal", **options)


def test_the_reversal_preset_learns_short_palindromes(build):
    model = build("stack_rnn_lm_reversal", symbols=2, closed_vocabulary=True)
    optimizer = torch.optim.Adam(model.parameters(), ARCHITECTURES["stack_rnn_lm_reversal"].preset["lr"])
    halves = range(8, 13)
    differences = []
    for update in range(250):
        half = halves[update % len(halves)]
        word = torch.randint(4, 6, (10, half))
        tokens = torch.nn.functional.pad(torch.cat([word, word.flip(1)], dim=1), (1, 1), value=EOS)
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        differences.append(loss.item() - (half * math.log(2) + math.log(len(halves))) / (2 * half + 1))
    assert sum(differences[-20:]) / 20 < 0.1  # guessing the second half would cost 0.33
