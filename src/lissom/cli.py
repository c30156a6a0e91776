"""The commands. Each is a thin shell over the function of the same name."""

import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer import Argument, Option

import lissom
from lissom.errors import LissomError, OptionError, first_line, spelt_as_flags
from lissom.runtime.interrupts import STOP_SIGNALS

# How allocators, oneDNN and Python's threads each say it.
_NO_MEMORY = r"(?i)memory|bad_alloc|could not create a primitive$|can't start new thread"

app = typer.Typer(
    help=lissom.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)


def _option(panel: str, text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, show_default=False)


MODEL_HELP = "A Hub or timm name, a model's folder, a weights file with --arch, or a lissom folder."
DATA_HELP = (
    "A folder of photos or texts, whose subfolders are labels; "
    "a .txt, or a table such as .csv, .jsonl, .xlsx or .parquet; or hf:NAME."
)

Debug = Annotated[bool, Option("--debug", help="Show the traceback of an error.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]
Precision = Annotated[str | None, _option("Model", "fp32, bf16 or fp16.")]
NoSpecialTokens = Annotated[
    bool, _option("Model", "A language model's tokenizer adds none.", "--no-special-tokens")
]
ChatTemplate = Annotated[bool, _option("Model", "Each text is a user's message.", "--chat-template")]
Revision = Annotated[str | None, _option("Model", "A branch, tag or commit on the Hub.")]
Arch = Annotated[str | None, _option("Model", "The timm or Hub name of a weights file's architecture.")]
WeightsKey = Annotated[str | None, _option("Model", "Which weights of a checkpoint, such as model_ema.")]
Labels = Annotated[str | None, _option("Model", "The names of its outputs: a file of them, or a,b,c.")]
Mean = Annotated[str | None, _option("Model", "Pixel means, such as 0.485,0.456,0.406.")]
Std = Annotated[str | None, _option("Model", "Pixel standard deviations, likewise.")]
Resize = Annotated[int | None, _option("Model", "Pixels to resize to, before the central crop.")]
Fit = Annotated[str | None, _option("Model", "How a photo meets that size: crop, squash or pad.")]
Interpolation = Annotated[str | None, _option("Model", "Such as bilinear or bicubic.")]
Output = Annotated[str | None, _option("Model", "tokens, for patch features. Default: pooled.")]
Tokenizer = Annotated[str | None, _option("Model", "A name or folder, if the model has none.")]
Prompt = Annotated[str | None, _option("Model", "Text to put before each input, or its name.")]
QueryPrompt = Annotated[str | None, _option("Model", "For an embedder's queries. Default: its own.")]
DocumentPrompt = Annotated[str | None, _option("Model", "For an embedder's documents. Default: its own.")]
MaxLength = Annotated[int | None, _option("Model", "Tokens to read of each text.")]
TextColumn = Annotated[str | None, _option("Data", "Of a table. Default: text.")]
PairColumn = Annotated[
    str | None, _option("Data", "Of a table of pairs: the second text. Default: text_pair.")
]
ImageColumn = Annotated[str | None, _option("Data", "Of a table of photos' paths. Default: image.")]
Encoding = Annotated[str | None, _option("Data", "Of text files, such as cp1252. Default: Unicode.")]
LabelColumn = Annotated[str | None, _option("Data", "Of a table. Default: label.")]
OnlyClasses = Annotated[bool, _option("Data", "Keep just the classes in the data.", "--only-classes")]
NoLabels = Annotated[bool, _option("Data", "Ignore the labels, and go by agreement.", "--no-labels")]
Limit = Annotated[int | None, _option("Data", "Read this many inputs, drawn evenly.")]
Seed = Annotated[int | None, _option("Data", "Fixes every random choice. Default: 0.")]
BatchSize = Annotated[int | None, _option("Speed", "The batch size to be fast at. Default: 8, or as tuned.")]
Device = Annotated[str | None, _option("Speed", "cpu or cuda. Default: cuda if there is one.")]
Threads = Annotated[int | None, _option("Speed", "CPU threads. Default: one a core.")]


@contextmanager
def _keywords(context: typer.Context) -> Iterator[dict[str, Any]]:
    """The options that were given, as the function's keyword arguments. Errors end in one line."""
    given = {name: value for name, value in context.params.items() if value is not None}
    debug = given.pop("debug")
    context.with_resource(spelt_as_flags.set(True))
    try:
        for name in given.keys() & {"mean", "std"}:
            given[name] = _numbers(name, given[name])
        yield given
    except typer.Exit, BrokenPipeError:
        raise
    except Exception as error:
        if debug:
            raise
        from lissom.report.text import printable

        if isinstance(error, LissomError):
            message = str(error)
        elif isinstance(error, MemoryError) or re.search(_NO_MEMORY, str(error)):
            message = "out of memory; try a smaller --batch-size or --limit"
        else:
            message = f"unexpected {type(error).__name__}: {first_line(error)}; --debug shows where"
        print(f"lissom: {printable(message)}", file=sys.stderr)
        raise typer.Exit(2) from None


def _show(result: object) -> None:
    from lissom.report.text import with_report

    # Of several processes, only the first has a result.
    if result is not None:
        print(with_report(result))


def _numbers(name: str, text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise OptionError(f"--{name} takes numbers between commas, such as 0.5,0.5,0.5") from None


@app.command()
def slim(
    context: typer.Context,
    model: Annotated[str, Argument(help=MODEL_HELP)],
    data: Annotated[str, Argument(help=DATA_HELP)],
    out: Annotated[str, Option("--out", "-o", help="The folder to write.")],
    max_drop: Annotated[
        float | None, _option("Budget", "Points of accuracy to lose (1), or percent of perplexity (10).")
    ] = None,
    min_agreement: Annotated[
        float | None, _option("Budget", "Percent of answers to keep. Default: 95.")
    ] = None,
    confidence: Annotated[
        float | None, _option("Budget", "With which the budget holds, in percent. Default: 90.")
    ] = None,
    no_fallback: Annotated[
        bool, _option("Budget", "Leave the original out of the folder.", "--no-fallback")
    ] = False,
    speedup: Annotated[
        float | None, _option("Budget", "The best model this much faster than PyTorch.")
    ] = None,
    size: Annotated[float | None, _option("Budget", "The best with this share of the parameters.")] = None,
    compute: Annotated[
        float | None, _option("Budget", "Gates that use this share of the multiply-adds.")
    ] = None,
    adaptive: Annotated[
        bool, _option("Budget", "Also try gates, for up to 30 minutes.", "--adaptive")
    ] = False,
    levers: Annotated[
        str | None,
        _option("Budget", "Use only these: resolution,tokens,heads,neurons,int8,students,gates,escalation."),
    ] = None,
    runtime: Annotated[
        str | None, _option("Speed", "Search for onnxruntime or openvino alone. Default: the faster.")
    ] = None,
    students: Annotated[
        str | None,
        _option("Budget", "Small pretrained models to try: auto (downloads some), none, or names."),
    ] = None,
    protect: Annotated[
        list[str] | None, _option("Budget", "Hold this class to the budget. Repeatable.")
    ] = None,
    keep_index: Annotated[bool, _option("Budget", "Go by recall among old vectors.", "--keep-index")] = False,
    minutes: Annotated[float | None, _option("Budget", "A ceiling on the whole run. Default: 15.")] = None,
    plan: Annotated[str | None, _option("Budget", "Replay the plan in an earlier lissom.json.")] = None,
    only_classes: OnlyClasses = False,
    no_labels: NoLabels = False,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    image_column: ImageColumn = None,
    encoding: Encoding = None,
    label_column: LabelColumn = None,
    eval_data: Annotated[str | None, _option("Data", "Inputs for the final check.")] = None,
    limit: Limit = None,
    seed: Seed = None,
    batch_size: BatchSize = None,
    device: Device = None,
    threads: Threads = None,
    revision: Revision = None,
    arch: Arch = None,
    weights_key: WeightsKey = None,
    labels: Labels = None,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    fit: Fit = None,
    interpolation: Interpolation = None,
    output: Output = None,
    tokenizer: Tokenizer = None,
    prompt: Prompt = None,
    query_prompt: QueryPrompt = None,
    document_prompt: DocumentPrompt = None,
    max_length: MaxLength = None,
    precision: Precision = None,
    no_special_tokens: NoSpecialTokens = False,
    chat_template: ChatTemplate = False,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Make a model faster, within a quality budget. Ctrl-C saves the best one so far."""
    with _keywords(context) as keywords:
        _show(lissom.slim(**keywords))


@app.command()
def inspect(
    context: typer.Context,
    model: Annotated[str, Argument(help=MODEL_HELP)],
    data: Annotated[
        list[str] | None, Argument(help=f"Each is one data set, or one photo. {DATA_HELP}")
    ] = None,
    *,
    out: Annotated[str, Option("--out", "-o", help="The folder to write.")],
    text: Annotated[list[str] | None, _option("Data", "A text, in place of DATA. Repeatable.")] = None,
    layers: Annotated[str | None, _option("Views", "Show the maps of these layers, such as 0,4-6.")] = None,
    heads: Annotated[str | None, _option("Views", "Show the maps of these heads, likewise.")] = None,
    figures: Annotated[str | None, _option("Views", "Also write the figures, as svg or pdf.")] = None,
    sample: Annotated[
        int | None, _option("Views", "Inputs for importance and contributions. Default: 32.")
    ] = None,
    exact: Annotated[bool, _option("Views", "Also remove each head in turn. Slow.", "--exact")] = False,
    no_attention: Annotated[bool, _option("Views", "Look only at the experts.", "--no-attention")] = False,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    image_column: ImageColumn = None,
    encoding: Encoding = None,
    limit: Limit = None,
    seed: Seed = None,
    batch_size: Annotated[int | None, _option("Speed", "Inputs at a time. Default: 8.")] = None,
    device: Device = None,
    threads: Threads = None,
    precision: Precision = None,
    max_memory: Annotated[
        str | None, _option("Speed", "Offload a language model past this, such as 6GB.")
    ] = None,
    revision: Revision = None,
    arch: Arch = None,
    weights_key: WeightsKey = None,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    fit: Fit = None,
    interpolation: Interpolation = None,
    output: Output = None,
    tokenizer: Tokenizer = None,
    prompt: Prompt = None,
    query_prompt: QueryPrompt = None,
    document_prompt: DocumentPrompt = None,
    max_length: MaxLength = None,
    no_special_tokens: NoSpecialTokens = False,
    chat_template: ChatTemplate = False,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Show what each attention head does, and what a mixture of experts routes where."""
    with _keywords(context) as keywords:
        _show(lissom.inspect(keywords.pop("model"), *keywords.pop("data", ()), **keywords))


@app.command()
def distill(
    context: typer.Context,
    teacher: Annotated[str, Argument(help=MODEL_HELP)],
    student: Annotated[str, Argument(help="A Hub or timm name, a model's folder, or a lissom folder.")],
    data: Annotated[str, Argument(help=DATA_HELP)],
    out: Annotated[str, Option("--out", "-o", help="The folder to write.")],
    epochs: Annotated[
        int | None, _option("Training", "Default: from 12 down to 3 as the data grows.")
    ] = None,
    learning_rate: Annotated[
        float | None, _option("Training", "Its peak. Default: by the student's size.")
    ] = None,
    optimizer: Annotated[str | None, _option("Training", "adamw, muon, adam or sgd.")] = None,
    batch_size: Annotated[int | None, _option("Training", "Inputs in a step, over all processes.")] = None,
    temperature: Annotated[float | None, _option("Training", "Softens both models' answers.")] = None,
    label_weight: Annotated[
        float | None, _option("Training", "The true labels' share of the loss. Default: 0.")
    ] = None,
    match: Annotated[
        str | None, _option("Training", "Take the outputs for logits, embedding or values.")
    ] = None,
    hidden: Annotated[
        list[str] | None, _option("Training", "Also match STUDENT=TEACHER modules. Repeatable.")
    ] = None,
    no_labels: NoLabels = False,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    image_column: ImageColumn = None,
    encoding: Encoding = None,
    label_column: LabelColumn = None,
    eval_data: Annotated[str | None, _option("Data", "Inputs for the final check.")] = None,
    limit: Limit = None,
    seed: Seed = None,
    device: Device = None,
    threads: Threads = None,
    revision: Revision = None,
    arch: Arch = None,
    weights_key: WeightsKey = None,
    labels: Labels = None,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    fit: Fit = None,
    interpolation: Interpolation = None,
    tokenizer: Tokenizer = None,
    prompt: Prompt = None,
    query_prompt: QueryPrompt = None,
    document_prompt: DocumentPrompt = None,
    max_length: MaxLength = None,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Train a student to answer as the teacher does.

    Run it again to resume. Model options are the teacher's.
    """
    with _keywords(context) as keywords:
        _show(lissom.distill(**keywords))


@app.command()
def demo(
    context: typer.Context,
    out: Annotated[str, Option("--out", "-o", help="The folder to write.")] = "lissom-demo",
    debug: Debug = False,
) -> None:
    """Slim a sentence embedder and inspect an image model, with nothing to supply, within five minutes."""
    with _keywords(context) as keywords:
        _show(lissom.demo(**keywords))


@app.command()
def compare(
    context: typer.Context,
    models: Annotated[list[str], Argument(help=f"Two or more. {MODEL_HELP}")],
    data: Annotated[str, Option(help=DATA_HELP)],
    out: Annotated[str | None, Option("--out", "-o", help="A .csv, .jsonl or .html file.")] = None,
    only_classes: OnlyClasses = False,
    no_labels: NoLabels = False,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    image_column: ImageColumn = None,
    encoding: Encoding = None,
    label_column: LabelColumn = None,
    limit: Limit = None,
    seed: Seed = None,
    batch_size: BatchSize = None,
    device: Device = None,
    threads: Threads = None,
    revision: Revision = None,
    arch: Arch = None,
    weights_key: WeightsKey = None,
    labels: Labels = None,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    fit: Fit = None,
    interpolation: Interpolation = None,
    output: Output = None,
    tokenizer: Tokenizer = None,
    prompt: Prompt = None,
    query_prompt: QueryPrompt = None,
    document_prompt: DocumentPrompt = None,
    max_length: MaxLength = None,
    quiet: Quiet = False,
    debug: Debug = False,
) -> None:
    """Show quality and speed side by side, each model against the first."""
    with _keywords(context) as keywords:
        print(lissom.compare(*keywords.pop("models"), **keywords))


@app.command()
def run(
    context: typer.Context,
    model: Annotated[str, Argument(help=MODEL_HELP)],
    inputs: Annotated[list[str], Argument(help="Photos, texts, or files or folders of them.")],
    out: Annotated[str | None, Option("--out", "-o", help="A .csv, .jsonl or .npy file.")] = None,
    top: Annotated[int, Option(help="How many classes to give for each input.")] = 1,
    text_column: TextColumn = None,
    pair_column: PairColumn = None,
    image_column: ImageColumn = None,
    encoding: Encoding = None,
    runtime: Annotated[str | None, _option("Speed", "Only openvino, onnxruntime or pytorch.")] = None,
    effort: Annotated[
        float | None, _option("Speed", "If it escalates: under 1 is faster, over 1 is safer.")
    ] = None,
    batch_size: BatchSize = None,
    device: Device = None,
    threads: Threads = None,
    revision: Revision = None,
    arch: Arch = None,
    weights_key: WeightsKey = None,
    labels: Labels = None,
    mean: Mean = None,
    std: Std = None,
    resize: Resize = None,
    fit: Fit = None,
    interpolation: Interpolation = None,
    output: Output = None,
    tokenizer: Tokenizer = None,
    prompt: Prompt = None,
    max_length: MaxLength = None,
    debug: Debug = False,
) -> None:
    """Predict, as CSV on standard output or into a file. The status is 1 if any input was unreadable."""
    with _keywords(context) as keywords:
        from lissom.api.run import run_in_parts

        rows = truncated = unfamiliar = failed = 0
        for part in run_in_parts(
            keywords.pop("model"), *keywords.pop("inputs"), terminal=sys.stdout.buffer, **keywords
        ):
            rows, failed = rows + len(part), failed + part["error"].count()
            truncated += part["truncated"].eq(True).sum() if "truncated" in part else 0
            unfamiliar += part["unfamiliar"].eq(True).sum() if "unfamiliar" in part else 0
        if unfamiliar:
            print(
                f"lissom: {unfamiliar} of {rows} inputs are unlike the data that it was slimmed on",
                file=sys.stderr,
            )
        if truncated:
            print(f"lissom: {truncated} of {rows} inputs were truncated", file=sys.stderr)
        if failed:
            print(
                f"lissom: {failed} of {rows} inputs could not be read; their rows are marked", file=sys.stderr
            )
            raise typer.Exit(1)


@app.command()
def export(
    context: typer.Context,
    directory: Annotated[str, Argument(help="A folder that `lissom slim` or `distill` wrote.")],
    out: Annotated[str, Option("--out", "-o", help="The folder to write.")],
    debug: Debug = False,
) -> None:
    """Write a folder that Optimum, sentence-transformers, fastembed and transformers.js open."""
    with _keywords(context) as keywords:
        from lissom.report.text import aligned

        place = lissom.export(**keywords)
        print(aligned([("Exported", str(place)), ("To load it", f"see {place / 'README.md'}")]))


@app.command()
def tune(
    context: typer.Context,
    directory: Annotated[str, Argument(help="A folder that `lissom slim` wrote.")],
    batch_size: BatchSize = None,
    device: Device = None,
    threads: Threads = None,
    debug: Debug = False,
) -> None:
    """Pick the runtime again, on the machine that will serve the model."""
    with _keywords(context) as keywords:
        print(lissom.tune(**keywords).to_string(index=False, na_rep="", float_format="{:.3g}".format))


def main() -> None:
    # Pillow warns of photos that are well within lissom's own limit.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    # A scheduler's stop, or a closed terminal, then keeps work and clears up as Ctrl-C does.
    for number in STOP_SIGNALS:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(app(standalone_mode=False))
    except typer.Abort:
        sys.exit(130)
    except typer.TyperException as error:
        if message := error.format_message():
            print(f"lissom: {message} See `lissom --help`.", file=sys.stderr)
        sys.exit(2)
