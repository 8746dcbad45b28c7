"""The command's exit statuses, messages and files. Usage: command_test.py GRAPHOPT"""

import json
import os
import resource
import signal
import struct
import subprocess
import sys
import tempfile
import unittest
import zipfile
import zlib
from pathlib import Path

GRAPHOPT = os.path.abspath(sys.argv.pop(1))
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "fp8_mlp.pt2"
GRAPH = """graph(x: f32[2], scale: f32[]) {
  return cast(mul(x, scale), e4m3fn), max(abs(x))
}"""

# It writes a buffer with data, a weight without, and a user input.
STATEFUL = """graph(count: f32[] = buffer("count"), w: f32[3] = parameter("w"),
    total: f32[3], x: f32[3]) {
  next = add(count, 1.0)
  write count = next
  write w = sub(w, mul(x, next))
  write total = add(total, w)
  return next, mul(w, total)
}
data count "AAAAAA=="
"""


def tensors(metadata=None, /, **entries):
    header, offset = {"__metadata__": metadata} if metadata else {}, 0
    for name, (dtype, shape, size) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(offset)


class Command(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.cache = Path(self.enterContext(tempfile.TemporaryDirectory())) / "cache"
        self.write("a.graph", GRAPH.encode())

    def write(self, name, data):
        (self.folder / name).write_bytes(data)
        return name

    def call(self, *args, status=0, **options):
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GRAPHOPT_CACHE_DIR": str(self.cache)}
        done = subprocess.run(
            [GRAPHOPT, *map(str, args)],
            cwd=self.folder,
            env=env,
            capture_output=True,
            text=True,
            check=False,
            **options,
        )
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def fails(self, cause, *args, **options):
        """One message that names the cause, no result, and no file changed or left behind."""
        before = {path: path.read_bytes() for path in self.folder.iterdir()}
        done = self.call(*args, status=1, **options)
        self.assertIn(cause, done.stderr)
        self.assertEqual((len(done.stderr.splitlines()), done.stdout), (1, ""))
        self.assertEqual({path: path.read_bytes() for path in self.folder.iterdir()}, before)

    def edited_example(self, old, new):
        with zipfile.ZipFile(EXAMPLE) as source, zipfile.ZipFile(self.folder / "e.pt2", "w") as out:
            for name in source.namelist():
                data = source.read(name)
                out.writestr(name, data.replace(old, new) if name.endswith("model.json") else data)
        return "e.pt2"

    def test_an_older_graph_whose_aliases_could_matter_opens_but_is_no_pt2(self):
        for version in 2, 3:
            stored = (
                Path(__file__).resolve().parents[1]
                / f"fixtures/version{version}/unknown_view.graph"
            )
            self.call("opt", stored, "-o", "m.pb")
            done = self.call("opt", "m.pb", "-o", "m.pt2", status=int(version == 2))
            self.assertEqual("start again from the original .pt2" in done.stderr, version == 2)
            self.assertEqual((self.folder / "m.pt2").exists(), version == 3)

    def test_says_that_a_rule_replaces_a_built_in_one(self):
        for name in "cast.merge", "my.own":
            self.write("r.rules", f"rule {name} exact {{ match neg(neg(x)) replace x }}".encode())
            done = self.call("opt", "a.graph", "--rules", "r.rules", "-o", "b.graph")
            self.assertEqual("replaces the built-in rule" in done.stderr, name == "cast.merge")

    def test_says_which_fp8_products_are_written_in_f32(self):
        graph = "graph(x: bf16[32, 32], w: bf16[32, 32] = parameter('w')) { return linear(x, w) }"
        self.write("m.graph", f"{graph} data w '{'A' * 2731}='".encode())
        for recipe, widened in ("mxfp8", True), ("current", False):
            done = self.call("opt", "m.graph", "--fp8", recipe, "-o", "m.pt2")
            self.assertEqual("1 of the FP8 products are written in f32" in done.stderr, widened)

    def test_fp8_reports_what_it_converts_and_skips(self):
        model = EXAMPLE.with_name("layernorm_mlp.pt2")
        flags = ["--fp8", "delayed", "--fp8-skip", "teacher", "--fp8-gradient", "tangent"]
        done = self.call("opt", model, *flags, "-o", "1.pt2", "--report", "1.json")
        self.assertIn("6 of 7 matrix products converted to FP8 (delayed)", done.stdout)
        report = json.loads((self.folder / "1.json").read_text())
        self.assertEqual(report["ops"]["graphopt.quantize"], 6)
        converted, (skipped,) = report["fp8"]["converted"], report["fp8"]["skipped"]
        self.assertEqual([product["a"][:4] for product in converted], 2 * ["e4m3"] + 4 * ["e5m2"])
        self.assertEqual(skipped["layer"], "teacher")
        self.assertIn(skipped["reason"], self.call("plan", model, *flags).stderr)
        self.assertIn("state.fp8.model.up.grad_scale", self.call("run", "1.pt2").stdout)

    def test_fp8_options_need_their_recipe(self):
        for flags in (["--fp8-margin", 1], ["--fp8", "current", "--fp8-history", 4], ["--fp8", 8]):
            self.assertIn("--fp8", self.call("opt", "a.graph", *flags, status=2).stderr)
        self.fails("no layer matches 'fc'", "opt", "a.graph", "--fp8=mxfp8", "--fp8-only=fc")

    def test_opt_reports_and_then_has_nothing_left_to_do(self):
        self.call("opt", EXAMPLE, "-o", "1.pb", "--report", "1.json")
        self.call("opt", "1.pb", "-o", "2.graph", "--report", "2.json")
        self.call("opt", "2.graph", "-o", "3.pb")
        first, second = (json.loads((self.folder / f"{n}.json").read_text()) for n in (1, 2))
        self.assertGreater(first["rules"]["fp8.delayed_amax"], 0)
        self.assertEqual(sum(first["ops"].values()), first["nodes_after"])
        self.assertEqual(set(first["seconds"]), {"load", "rewrite"})
        self.assertEqual((second["rules"], second["ops"]), ({}, first["ops"]))
        self.assertEqual((self.folder / "1.pb").read_bytes(), (self.folder / "3.pb").read_bytes())

    def test_opt_ends_with_the_layers_that_it_recognized_or_nearly_did(self):
        layers = b"""graph(x: f32[250]) {
          gate = mul(x, sigmoid(x))
          return gate, mul(mul(x, 0.5), add(erf(div(x, 1.41421)), 1))
        }"""
        done = self.call("opt", self.write("layers.graph", layers))
        self.assertRegex(
            done.stdout,
            r"recognized:\n  SiLU +1 +saves 1.0 kB of results in between\n\nnearly recognized:\n"
            r"  GELU at .*: its constant is not sqrt\(2\) to full precision\n$",
        )

    def test_auto_says_which_device_it_took(self):
        done = self.call("run", "a.graph", "--seed", 3)
        self.assertIn("running on cpu", done.stderr)
        self.assertIn("output_0: e4m3fn[2]", done.stdout)

    def test_cuda_without_a_gpu_plans_but_does_not_run(self):
        plan = json.loads(self.call("plan", "a.graph", "--device", "cuda", "--json").stdout)
        self.assertEqual([step["kind"] for step in plan["steps"]], ["kernel"])
        self.fails("cannot run on cuda", "run", "a.graph", "--device", "cuda")

    def test_bench_times_a_run_and_its_steps(self):
        report = json.loads(self.call("bench", "a.graph", "--json", "--runs", 4).stdout)
        self.assertEqual((report["device"], report["runs"]), ("cpu", 4))
        self.assertTrue(0 < report["min_ms"] <= report["median_ms"])
        flags = ["a.graph", "--device", "cuda-emu", "--no-opt"]
        plan = json.loads(self.call("plan", *flags, "--json").stdout)
        report = json.loads(self.call("bench", *flags, "--json", "--per-step", "--runs", 1).stdout)
        self.assertEqual(
            [step["bytes"] for step in report["steps"]],
            [step["bytes_read"] + step["bytes_written"] for step in plan["steps"]],
        )
        self.assertGreater(report["copy"]["gb_per_s"], 0)
        self.assertIn("no GPU result", report["note"])
        self.assertIn("no GPU result", self.call("bench", *flags, "--runs", 1).stdout)
        self.call("bench", "a.graph", "--runs", 0, status=2)

    def test_a_cache_that_cannot_be_written_is_reported(self):
        self.cache.write_text("a file")
        done = self.call("run", "a.graph", "--device", "cuda-emu")
        self.assertIn("compiled kernels are not cached", done.stderr)
        self.assertIn("output_1", done.stdout)

    def test_bad_graph_files(self):
        self.write("out.pb", b"old")
        for name, data, cause in [
            ("cut.pt2", EXAMPLE.read_bytes()[:3000], "truncated"),
            ("text.pt2", b"hello", "not a zip archive"),
            ("text.pb", b"hello", "not a graphopt .pb file"),
            ("empty.pb", b"", "empty"),
            ("model.onnx", b"hello", "expected a graph in a .pt2, .pb, .graph or .trace file"),
            ("bad.graph", b"graph(x: f33[]) {}", "bad.graph:1:10: expected a dtype"),
        ]:
            self.fails(cause, "opt", self.write(name, data), "-o", "out.pb")
        self.fails(
            "e.rules: the file is empty", "opt", "a.graph", "--rules", self.write("e.rules", b"")
        )
        self.fails("missing.pt2: No such file", "opt", "missing.pt2", "-o", "out.pb")
        self.fails(
            "runs: acme.abs.default",
            "run",
            self.edited_example(b"aten.abs", b"acme.abs"),
        )
        self.fails("'nodes'", "print", self.edited_example(b'"nodes"', b'"knots"'))

    def test_bad_inputs(self):
        self.write("out.safetensors", b"old")
        x, scale = ("F32", [2], 8), ("F32", [], 4)
        for data, cause in [
            (tensors(x=x), "the input 'scale' (f32[]) is missing"),
            (tensors(y=x, scale=scale), "no input named 'y'; it takes x, scale"),
            (tensors(x=("F16", [2], 4), scale=scale), "input 'x': expected f32[2], found f16[2]"),
            (tensors(x=("F32", [3], 12), scale=scale), "input 'x': expected f32[2], found f32[3]"),
            (tensors(x=x, scale=scale)[:-1], "truncated"),
            (b"PK\3\4 and so on", "not a safetensors file"),
        ]:
            self.fails(
                cause,
                "run",
                "a.graph",
                "--inputs",
                self.write("in", data),
                "--outputs",
                "out.safetensors",
            )

    def test_an_output_survives_a_failed_write(self):
        def small_disk():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

        self.write("out.pb", b"old")
        self.fails("cannot write out.pb", "opt", EXAMPLE, "-o", "out.pb", preexec_fn=small_disk)
        self.fails(
            "cannot write no/r.json", "opt", "a.graph", "-o", "out.pb", "--report", "no/r.json"
        )
        self.fails("two outputs are both", "opt", "a.graph", "-o", "x.pb", "--report", "./x.pb")
        self.fails("can be written as .pb or .graph", "opt", "a.graph", "-o", "out.txt")

    def test_no_output_replaces_an_input(self):
        weights = self.write("w.safetensors", tensors(w=("F32", [2], 8)))
        metadata = {"file": weights, "of.w": "w"}
        metadata["crc32"] = f"{zlib.crc32((self.folder / weights).read_bytes()):08x}"
        lines = [f'metadata "graphopt.weights.{key}" "{text}"' for key, text in metadata.items()]
        text = 'graph(w: f32[2] = buffer("w"), x: f32[2]) { write w = add(w, x) return w }'
        graph = self.write("b.graph", "\n".join([text, *lines]).encode())
        inputs, rules = self.write("in", tensors(x=("F32", [2], 8))), self.write("rules", b"#")
        reading = [graph, "--inputs", inputs, "--rules", rules]
        for source in (graph, weights, inputs, rules):
            (self.folder / "soft.svg").symlink_to(source)
            (self.folder / "hard.dot").hardlink_to(self.folder / source)
            for command, flags in {
                "opt": "-o --report --html",
                "run": "--outputs --state-out",
            }.items():
                for flag in flags.split():
                    for path in (self.folder / source, "soft.svg", "hard.dot"):
                        if (flag, path) != ("-o", self.folder / graph):
                            self.fails("would replace an input", command, *reading, flag, path)
            for link in ("soft.svg", "hard.dot"):
                (self.folder / link).unlink()
        self.call("run", *reading, "--state-out", "s")
        self.fails("would replace an input", "run", *reading, "--state-in", "s", "--outputs", "./s")
        self.fails("two outputs are both", "run", *reading, "--state-out", "t", "--outputs", "./t")
        self.fails("two outputs are both", "opt", graph, "--html", "t", "--report", "./t")
        self.call("run", *reading, "--state-in", "s", "--state-out", "./s")
        self.call("opt", *reading, "-o", f"./{graph}")

    def test_a_limit_is_named(self):
        names = "abcdefgh"
        symbols = "".join(f"symbol {name} in [1, 2] = 1\n" for name in names)
        long = "*".join([f"({'+'.join(names)})"] * 4)
        for cause, shape, number in [
            ("limit of 2000 characters", long, 1),
            ("limit of 2000 characters", "a", long),
            ("divides by zero", "a//0", 1),
            ("overflows", f"a*{2**40}*{2**40}", 1),
        ]:
            text = f"{symbols}graph(x: f32[{shape}]) {{ return add(x, {number}) }}"
            self.fails(cause, "print", self.write("b.graph", text.encode()))
        for cause, items in {
            f"a list is above the limit of {2**20}": f"[1] * {2**20 + 1}",
            "a range is above the limit of 64": "range(0, 65)",
        }.items():
            for body in (f"where len({items}) > 0 replace x", f"replace x * len({items})"):
                rule = f"rule my.long lossy {{ match abs(x) {body} }}"
                rules = "--rules", self.write("long.rules", rule.encode()), "--only", "my.long"
                done = self.call("opt", "a.graph", "--numerics", "lossy", *rules)
                self.assertIn(cause, done.stderr)

    def test_an_archive_that_is_too_old(self):
        for version in (2, {"major": 5, "minor": 1}):
            with zipfile.ZipFile(self.folder / "old.pt2", "w") as archive:
                program = json.dumps({"schema_version": version})
                archive.writestr("serialized_exported_program.json", program)
            self.fails("export it again with torch 2.6 or later", "print", "old.pt2")

    def test_wrong_usage(self):
        for args in [
            (),
            ("opt",),
            ("rules",),
            ("run", "a.graph", "--inputs", ""),
            ("run", "a.graph", "--device", "tpu"),
            ("run", "a.graph", "--steps", "0"),
            ("run", "a.graph", "--state-in", ""),
            ("explain", "a.graph"),
        ]:
            self.call(*args, status=2)

    def read(self, name):
        return (self.folder / name).read_bytes()

    def expect_resuming_equals_not_stopping(self, graph, *flags):
        def run(steps, *more):
            return self.call("run", graph, "--steps", steps, *more).stdout

        whole = run(5, *flags, "--state-out", "whole", "--outputs", "whole.out")
        run(1, *flags, "--state-out", "part", "--device", "reference")
        run(2, *flags, "--state-in", "part", "--state-out", "part", "--no-opt")
        # The seed comes from the file.
        rest = run(2, "--state-in", "part", "--state-out", "part", "--outputs", "part.out")
        self.assertEqual(rest, whole)
        self.assertEqual(self.read("part"), self.read("whole"))
        self.assertEqual(self.read("part.out"), self.read("whole.out"))
        self.assertNotEqual(run(4, *flags), whole)

    def test_resuming_equals_not_stopping(self):
        graph = self.write("s.graph", STATEFUL.encode())
        self.expect_resuming_equals_not_stopping(graph, "--seed", 7)
        self.assertIn(b'"input.total"', self.read("whole"))
        self.assertIn(b'"state.w"', self.read("whole"))

    def test_dropout_resumes_verifies_and_follows_the_seed(self):
        noisy = STATEFUL.replace("mul(x, next)", "dropout(mul(x, rand([3])), 0.25, True)")
        graph = self.write("s.graph", noisy.encode())
        self.expect_resuming_equals_not_stopping(graph, "--seed", 7)
        self.call("verify", graph, "--seed", 7)
        self.write("r.graph", b"graph(x: f32[4]) { return rand_like(x) }")
        run = ("run", "r.graph", "--inputs", self.write("x", tensors(x=("F32", [4], 16))))
        first, again, other = (self.call(*run, "--seed", seed).stdout for seed in (1, 1, 2))
        self.assertEqual(first, again)
        self.assertNotEqual(first, other)
        self.assertNotIn("generator", first)

    def test_steps_are_printed_and_numbered_across_runs(self):
        graph = self.write("s.graph", STATEFUL.encode())
        self.call("run", graph, "--steps", 3, "--state-out", "s")
        # The state stands in for the inputs that it holds.
        inputs = self.write("x", tensors(x=("F32", [3], 12)))
        done = self.call(
            "run", graph, "--inputs", inputs, "--state-in", "s", "--steps", 2, "--print-steps"
        )
        self.assertEqual(
            done.stdout.splitlines()[:2], ["step 4  output_0 = 4", "step 5  output_0 = 5"]
        )

    def test_bad_state_files(self):
        graph = self.write("s.graph", STATEFUL.encode())
        vector = ("F32", [3], 12)
        good = {"state.count": ("F32", [], 4), "state.w": vector, "input.total": vector}
        run = ("run", graph, "--inputs", "in", "--state-in", "s", "--state-out", "s")
        self.write("in", tensors(w=vector, total=vector, x=vector))
        for cause, data in {
            "lacks 'state.w', 'input.total'": tensors(**{"state.count": good["state.count"]}),
            "has 'state.more'": tensors(**good, **{"state.more": vector}),
            "'state.w': expected f32[3], found i32[3]": tensors(
                **{**good, "state.w": ("I32", [3], 12)}
            ),
            "version 2": tensors({"graphopt.state_version": "2"}, other=("F4", [2], 1)),
            "recipe 'delayed'": tensors({"graphopt.recipe": "delayed"}, **good),
            "graphopt.steps": tensors({"graphopt.steps": "-1"}, **good),
            "truncated": tensors(**good)[:-1],
            "not a safetensors file": b"",
        }.items():
            self.write("s", data)
            self.fails(cause, *run)
        self.write("s", tensors(**good))
        self.fails("would replace an input", *run, "--outputs", "s")
        self.fails("cannot write no/out", *run, "--outputs", "no/out")
        self.fails("cannot read none", "run", graph, "--state-in", "none")
        self.call(*run)

    def test_a_failed_step_leaves_the_state_file(self):
        checked = STATEFUL.replace("return next", 'return graphopt.check(next, lt(next, 4), "big")')
        run = ("run", self.write("s.graph", checked.encode()), "--state-out", "s")
        run += (
            "--inputs",
            self.write("in", tensors(**dict.fromkeys(["w", "total", "x"], ("F32", [3], 12)))),
        )
        self.call(*run, "--steps", 2)
        self.fails("step 2: big", *run, "--state-in", "s", "--steps", 9, "--outputs", "out")

    def test_verify_and_check_fail_on_a_wrong_rule(self):
        self.write(
            "w.rules", b"phase canonicalize rule wrong exact { match abs(x) replace neg(x) }"
        )
        self.call("verify", "a.graph")
        self.assertIn(
            "wrong",
            self.call("verify", "a.graph", "--rules", "w.rules", "--bisect", status=1).stdout,
        )
        self.assertIn("FAILED", self.call("rules", "check", "--rules", "w.rules", status=1).stdout)
        self.assertIn("w.rules:1:20", self.call("rules", "list", "--rules", "w.rules").stdout)


if __name__ == "__main__":
    unittest.main()
