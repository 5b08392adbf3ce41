"""Decoding, against CTranslate2 and against an earlier checkout. Exits 1 if a target is missed.

Each decoder lives in a process of its own, and they take turns. Times leave out loading and a first call. They are CPU
time on one thread, and wall time on more. A row is left out if its models are not given.
"""

import argparse
import functools
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

BEAM = 5
BATCH = 64
ALONE = 40  # sentences, or samples, that are decoded one at a time
SAMPLE_TOKENS = 40
Decode = Callable[[list[str]], list[str]]


class Decoder(NamedTuple):
    program: str  # "ours", "before" or "CTranslate2"
    model: str  # the name of one of the options
    precision: str = "fp32"


class Row(NamedTuple):
    name: str
    work: str  # "batches", "alone" or "generate"
    ours: Decoder
    other: Decoder
    target: float


def _against(program: str, model: str, precision: str = "fp32") -> tuple[Decoder, Decoder]:
    return Decoder("ours", model, precision), Decoder(program, model, "fp32" if program == "before" else precision)


PLAIN = Decoder("ours", "transformer")
ROWS = [
    Row("Plain transformer, float32", "batches", *_against("CTranslate2", "transformer"), 1.0),
    Row("Plain transformer, int8", "batches", *_against("CTranslate2", "transformer", "int8"), 1.5),
    Row("Plain transformer, one sentence alone", "alone", *_against("CTranslate2", "transformer"), 0.5),
    Row("CAS-LSTM, float32", "batches", *_against("before", "cas_lstm"), 1.8),
    Row("CAS-LSTM, int8", "batches", *_against("before", "cas_lstm", "int8"), 3.0),
    Row("CAS-LSTM, one sentence alone", "alone", *_against("before", "cas_lstm"), 3.0),
    Row("Superposition stack", "batches", Decoder("ours", "superposition"), PLAIN, 0.75),
    Row("Nondeterministic stack", "batches", Decoder("ours", "nondeterministic"), PLAIN, 0.75),
    Row("`generate`, Mogrifier", "generate", *_against("before", "mogrifier_lm"), 3.0),
    Row("`generate`, stack model", "generate", *_against("before", "stack_lm"), 3.0),
]


def _fill_spec(spec: Any, layers: Any) -> None:
    """Give CTranslate2's description of an encoder or a decoder the weights of ours."""
    import torch

    from cas_lstm_plugins.models.transformer_layers import sinusoids

    def linear(theirs: Any, *ours: Any) -> None:
        theirs.weight = torch.cat([layer.weight for layer in ours]).numpy(force=True)
        theirs.bias = torch.cat([layer.bias for layer in ours]).numpy(force=True)

    def norm(theirs: Any, ours: Any) -> None:
        theirs.gamma = ours.weight.numpy(force=True)
        theirs.beta = ours.bias.numpy(force=True)

    embeddings = spec.embeddings[0] if isinstance(spec.embeddings, list) else spec.embeddings
    embeddings.weight = layers.embed_tokens.weight.numpy(force=True)
    spec.position_encodings.encodings = sinusoids(torch.arange(1024), layers.embed_tokens.weight).numpy()
    norm(spec.layer_norm, layers.layer_norm)
    for theirs, ours in zip(spec.layer, layers.layers, strict=True):
        norm(theirs.self_attention.layer_norm, ours.self_attn_layer_norm)
        linear(theirs.self_attention.linear[0], ours.self_attn.q_proj, ours.self_attn.k_proj, ours.self_attn.v_proj)
        linear(theirs.self_attention.linear[1], ours.self_attn.out_proj)
        if hasattr(ours, "encoder_attn"):
            norm(theirs.attention.layer_norm, ours.encoder_attn_layer_norm)
            linear(theirs.attention.linear[0], ours.encoder_attn.q_proj)
            linear(theirs.attention.linear[1], ours.encoder_attn.k_proj, ours.encoder_attn.v_proj)
            linear(theirs.attention.linear[2], ours.encoder_attn.out_proj)
        norm(theirs.ffn.layer_norm, ours.final_layer_norm)
        linear(theirs.ffn.linear_0, ours.fc1)
        linear(theirs.ffn.linear_1, ours.fc2)


def _ctranslate2(path: Path, precision: str, threads: int) -> Decode:
    import ctranslate2
    from sentencepiece import SentencePieceProcessor

    from cas_lstm_plugins.inference.building import build_models
    from cas_lstm_plugins.storage.model_folder import read_model_folder

    folder = read_model_folder(path, "best")
    [model] = build_models([folder], "cpu")
    layers = (model.config.encoder_layers, model.config.decoder_layers)
    spec = ctranslate2.specs.TransformerSpec.from_config(layers, model.config.attention_heads, pre_norm=True)
    _fill_spec(spec.encoder, model.encoder)
    _fill_spec(spec.decoder, model.decoder)
    spec.decoder.projection.weight = model.decoder.output_projection.weight.numpy(force=True)
    spec.register_source_vocabulary(list(folder.vocabulary.pieces))
    spec.register_target_vocabulary(list(folder.vocabulary.pieces))
    spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = model.decoder.layer_norm.eps
    spec.validate()
    spec.optimize()
    with tempfile.TemporaryDirectory() as converted:
        spec.save(converted)
        compute_type = "int8" if precision == "int8" else "float32"
        translator = ctranslate2.Translator(
            converted, compute_type=compute_type, inter_threads=threads, intra_threads=1
        )
    subwords = SentencePieceProcessor(model_file=str(path / "sentencepiece.model"))

    def translate(lines: list[str]) -> list[str]:
        sources = subwords.encode(lines, out_type=str, num_threads=1)
        limit = 3 * max(map(len, sources)) + 10
        found = translator.translate_batch(sources, beam_size=BEAM, max_batch_size=BATCH, max_decoding_length=limit)
        return [subwords.decode(result.hypotheses[0]) for result in found]

    return translate


@functools.cache
def _load(decoder: Decoder, path: Path, threads: int) -> Decode:
    import cas_lstm_plugins

    logging.disable(logging.WARNING)  # about single lines
    if decoder.program == "CTranslate2":
        return _ctranslate2(path, decoder.precision, threads)
    options = {"precision": "int8"} if decoder.precision == "int8" else {}
    model: Any = cas_lstm_plugins.load(path, device="cpu", **options)
    if decoder.model.endswith("_lm"):
        return lambda seeds: [str(model.generate([""], seed=int(seeds[0]), max_tokens=SAMPLE_TOKENS))]
    return functools.partial(model.translate, beam=BEAM, batch_size=BATCH)


def _time(decoder: Decoder, path: Path, threads: int, calls: list[list[str]]) -> tuple[float, list[str]]:
    """In a decoder's own process: the seconds that these calls take, and their results."""
    import torch

    torch.set_num_threads(threads)
    decode = _load(decoder, path, threads)
    clock = time.process_time if threads == 1 else time.perf_counter
    start = clock()
    outputs = [line for lines in calls for line in decode(lines)]
    return clock() - start, outputs


def _use_checkout(path: Path | None) -> None:
    if path:
        sys.path.insert(0, str(path))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.whole.decoding", description=__doc__)
    parser.add_argument("source", type=Path, help="German sentences, such as Multi30k's test set")
    parser.add_argument("reference", type=Path, help="their translations")
    parser.add_argument("--before", type=Path, help="a checkout of the version to compare with")
    for model in dict.fromkeys(row.ours.model for row in ROWS):
        parser.add_argument(f"--{model.replace('_', '-')}", type=Path, help="a run or an export")
    parser.add_argument("--threads", type=int, nargs="+", default=[1], help="the targets hold on one")
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    return parser.parse_args()


def main() -> int:
    from sacrebleu import corpus_bleu

    from benchmarks.timing import machine
    from cas_lstm_plugins.text.files.reading import read_lines

    args = _arguments()
    lines = list(read_lines(args.source))
    references = [list(read_lines(args.reference))]
    calls = {
        "batches": [lines],
        "alone": [[line] for line in lines[:ALONE]],
        "generate": [[str(seed)] for seed in range(ALONE)],
    }
    # For every decoder alike: glibc would otherwise hand large buffers back to the kernel between calls.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(1 << 30), MALLOC_TRIM_THRESHOLD_=str(1 << 30))
    context = multiprocessing.get_context("spawn")
    processes = {
        program: ProcessPoolExecutor(1, context, _use_checkout, (args.before if program == "before" else None,))
        for program in ("ours", "before", "CTranslate2")
    }

    def run(decoder: Decoder, threads: int, work: list[list[str]]) -> tuple[float, list[str]]:
        return processes[decoder.program].submit(_time, decoder, getattr(args, decoder.model), threads, work).result()

    print(
        f"{machine()}\n\n| Work | Against | Threads | Ours, per second | Theirs | Ratio | Target | BLEU | Same text |"
    )
    print("|---|---|--:|--:|--:|--:|--:|---|--:|")
    missed = False
    for row in ROWS:
        pair = (row.ours, row.other)
        if not all(getattr(args, own.model) and (args.before or own.program != "before") for own in pair):
            continue
        for threads in args.threads:
            for decoder in pair:
                run(decoder, threads, [call[: 2 * BATCH] for call in calls[row.work][: ALONE // 2]])
            rounds = [[run(decoder, threads, calls[row.work]) for decoder in pair] for _ in range(args.repeats)]
            (our_time, ours), (their_time, theirs) = (min(results) for results in zip(*rounds, strict=True))
            ratio = their_time / our_time
            bleu = ""
            if row.work == "batches":
                bleu = " against ".join(f"{corpus_bleu(own, references).score:.2f}" for own in (ours, theirs))
            same = sum(own == other for own, other in zip(ours, theirs, strict=True))
            against = "the plain transformer" if row.other == PLAIN else row.other.program
            cells = [row.name, against, threads, f"{len(ours) / our_time:,.0f}", f"{len(ours) / their_time:,.0f}"]
            cells += [f"{ratio:.2f}", row.target if threads == 1 else "", bleu]
            cells += [f"{same / len(ours):.1%}" if row.ours.model == row.other.model and row.work != "generate" else ""]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            missed |= threads == 1 and ratio < row.target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
