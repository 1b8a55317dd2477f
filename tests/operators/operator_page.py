"""Prints docs/operators.md, from the operator table and the results of ONNX's node tests."""

import re
import subprocess
from collections import defaultdict

import onnx
from backend_suite import OTHER_JUDGES, all_cases, counts, reference_results
from harness import made

PAGE = """\
# Operators

<!-- `make operator-page` writes this file. -->

fastinfer runs {supported} of the {defined} operators of ONNX's default domain, up to opset
{opset}, and a model's local functions. It lacks {missing}.

It also runs operators that ONNX does not define:
{others}.
Most are retired from ONNX or are ONNX Runtime's own. `EfficientNMS_TRT` is TensorRT's plugin, and
may be in any domain, as may its two `TRT_FP8` quantizers. Like the plugin, it considers the 5,000
best scores of each image, and pads its results with zeros.

It runs {contrib} operators of ONNX Runtime's `com.microsoft` domain, which its optimisers, its
quantizer and onnxruntime-genai's builder write. The table at the end lists them, and
[Limits](limits.md#onnx-runtimes-operators) says where they differ from ONNX Runtime's.

Loading checks every node that an output depends on. If any cannot run, it fails with one message
that counts each missing operator and then names the nodes; if they do not all fit, `--verbose` or
the log has the rest. You can supply one as a [custom operator](api.md#custom-operators). Nothing
falls back to the CPU. [Limits](limits.md) covers types and control flow. To check
a model with no GPU:

```sh
build/fastinfer inspect model.onnx --arch=sm_90
```

## ONNX's node tests

onnx {version} has {counted} node tests on plain numeric tensors, less those for training, random
numbers and the 2-bit and e8m0 types. On the CPU reference {passed} pass ({share:.1%}), and none
gives a wrong answer. `make test-gpu` requires the same ones to pass on the GPU. The others are
refused at load:

| Unsupported operators | Tests |
|---|---|
{refused}

These tests are not judged by their own expected values:

| Tests | Judged by |
|---|---|
{judges}

## Supported operators

An attribute that is not listed is refused, and so is a value outside the brackets after it. One
whose name starts with two underscores is ignored. A test counts for an operator if that is its only
node.

| Operator | From opset | Attributes | Tests passed |
|---|---|---|---|
{operators}
"""


def table(rows) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def short_names(names) -> str:
    return ", ".join(f"`{name.removeprefix('test_')}`" for name in sorted(names))


def grouped(keys: dict[str, str]) -> list[tuple[str, str]]:
    return [
        (key, short_names(name for name in keys if keys[name] == key))
        for key in sorted(set(keys.values()))
    ]


def refused_operators(refusal: str) -> str:
    return ", ".join(sorted(set(re.findall(r'([\w.]+) \("', refusal))))


def attributes_cell(rows: list[tuple[int, list[str]]]) -> str:
    choices = defaultdict(dict)
    for word in (word for _, words in rows for word in words):
        name, _, values = word.lstrip("!").partition(":")[0].partition("=")
        choices[name] |= dict.fromkeys(filter(None, values.split("|")))
    return ", ".join(
        f"`{name}`" + (f" ({', '.join(values)})" if values else "")
        for name, values in sorted(choices.items())
    )


def operator_rows() -> dict[str, list[tuple[int, list[str]]]]:
    rows = defaultdict(list)
    for line in subprocess.check_output([made("build/operator_rows")], text=True).splitlines():
        domain, name, since, attributes = line.split(",")
        key = name if domain in ("", "*") else f"{domain}.{name}"
        rows[key].append((int(since), attributes.split()))
    return rows


def page() -> str:
    cases, rows = all_cases(), operator_rows()
    results = {name: why for name, why in reference_results().items() if counts(cases[name])}
    refusals = {name: refused_operators(why) for name, why in results.items() if why}
    verdicts = defaultdict(list)
    for name, refusal in results.items():
        if len(nodes := cases[name].model.graph.node) == 1:
            verdicts[nodes[0].op_type].append(not refusal)
    defined = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    contrib = {name for name in rows if name.startswith("com.microsoft.")}
    reasons = {name: " ".join(judge.__doc__.split()) for name, judge in OTHER_JUDGES.items()}
    return PAGE.format(
        supported=len(defined & rows.keys()),
        defined=len(defined),
        missing=", ".join(sorted(defined - rows.keys())),
        others=", ".join(sorted(rows.keys() - defined - contrib)),
        contrib=len(contrib),
        opset=onnx.defs.onnx_opset_version(),
        version=onnx.__version__,
        counted=len(results),
        passed=len(results) - len(refusals),
        share=1 - len(refusals) / len(results),
        refused=table(grouped(refusals)),
        judges=table((names, reason) for reason, names in grouped(reasons)),
        operators=table(
            (
                name,
                min(since for since, _ in rows[name]),
                attributes_cell(rows[name]),
                f"{sum(verdicts[name])} of {len(verdicts[name])}" if verdicts[name] else "",
            )
            for name in sorted(rows)
        ),
    )


if __name__ == "__main__":
    print(page(), end="")
