"""What people see: drawings, the page in headless Chromium, progress and suggestions.

Usage: pictures_test.py GRAPHOPT
"""

import html
import json
import os
import pty
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

GRAPHOPT = os.path.abspath(sys.argv.pop(1))
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "fp8_mlp.pt2"

# Markup for HTML, XML, DOT and C++, and the page's own placeholders.
NAME = '</script><img src=x onerror=alert(1)>&amp;"]; evil [label="\\N é */ /*SCRIPT*/'
SOURCE = "<b>bold</b><!--.py:1"
ESCAPED = NAME.replace("\\", "\\\\")
NAMED = f"""graph(`{ESCAPED}`: f32[2], s: f32[]) {{
  y = mul(`{ESCAPED}`, s)
  q = cast(y, e4m3fn) @ "{SOURCE}"
  return q
}}"""

# Runs in the page, after its own script. Uses it as a person would, and leaves what it saw.
DRIVER = """<script>{
const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((element) => element.textContent.trim());
const open = (tab) => all("nav button").find((button) => button.textContent === tab).click();
const filter = document.querySelector("input");
const type = (text) => { filter.value = text; filter.dispatchEvent(new Event("input")); };
const choose = (index) => {
  const list = document.querySelector("select");
  list.selectedIndex = index;
  list.dispatchEvent(new Event("change"));
};
const boxes = (side) => all(`.${side} g.marked`).map((g) => g.querySelector("text").textContent);
const seen = {};
try { STEPS } catch (error) { seen.error = String(error); }
document.body.replaceChildren(JSON.stringify(seen));
}</script></body>"""


class Pictures(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write(self, name, text):
        (self.folder / name).write_text(text, encoding="utf-8")
        return self.folder / name

    def call(self, *args, status=0, **options):
        command = [GRAPHOPT, *map(str, args)]
        done = subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, check=False, **options
        )
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def browse(self, graph, steps, *flags, command="opt"):
        device = "cuda-emu" if command == "opt" else "cpu"
        self.call(command, graph, "--html", "page.html", "--device", device, *flags)
        page = (self.folder / "page.html").read_text(encoding="utf-8")
        driven = self.write("driven.html", page.replace("</body>", DRIVER.replace("STEPS", steps)))
        # Chromium's sandbox does not start as root. Nothing is fetched.
        browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"]
        browser += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser += [f"--user-data-dir={self.folder / 'profile'}", driven.as_uri()]
        dom = subprocess.run(browser, capture_output=True, text=True, check=True).stdout
        seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
        self.assertNotIn("error", seen)
        return seen

    def test_the_page_shows_a_chosen_rewrite_the_misses_and_the_plan(self):
        rules = self.write("my.rules", "rule my.near exact { match gelu(neg(x)) replace x }")
        seen = self.browse(
            EXAMPLE,
            """seen.listed = all("option").length;
            type("delayed_amax"); choose(1);
            seen.filtered = all("option").length;
            seen.matched = boxes("before").sort(); seen.added = boxes("after");
            seen.fill = all("g.marked > path").map((path) => getComputedStyle(path).fill);
            seen.text = texts("main")[0];
            open("Whole graph");
            seen.boxes = all(".after g.node[id^=n]:not([id^=node])").length;
            seen.in_whole = boxes("after");
            open("Near misses"); seen.misses = texts("main")[0];
            open("Plan"); seen.plan = all("tr").slice(1).map((row) => row.cells[2].textContent);""",
            *("--rules", rules, "--report", "report.json"),
        )
        report = json.loads((self.folder / "report.json").read_text())
        self.assertEqual(seen["listed"], sum(report["rules"].values()))
        self.assertEqual(seen["filtered"], report["rules"]["fp8.delayed_amax"])
        self.assertEqual(seen["matched"], ["abs", "amax", "graphopt.quantize"])
        self.assertEqual(seen["added"], ["graphopt.quantize_amax"])
        self.assertEqual(len(set(seen["fill"]) - {"rgb(255, 255, 255)"}), 2)
        self.assertIn("not depends_on(scale, x)", seen["text"])
        self.assertRegex(seen["text"], r"fp8_mlp.py:\d+")
        self.assertEqual(seen["boxes"], report["nodes_after"])
        self.assertEqual(seen["in_whole"], ["graphopt.quantize_amax"])
        self.assertRegex(seen["misses"], r"(?s)^my.near: 1 place.*neg")
        plan = json.loads(self.call("plan", EXAMPLE, "--json", "--device", "cuda-emu").stdout)
        expected = [f"{step['bytes_read']:,}" for step in plan["setup"] + plan["steps"]]
        self.assertEqual(seen["plan"], expected)

    def test_a_large_graph_is_drawn_only_around_each_rewrite(self):
        lines = [f"x{i + 1} = sin(t(t(x{i})))" for i in range(1000)]
        graph = "graph(x0: f32[2, 3]) {\n" + "\n".join(lines) + "\nreturn x1000 }"
        seen = self.browse(
            self.write("long.graph", graph),
            """type("compose"); choose(700); seen.boxes = all("g.node").length;
            open("Whole graph"); seen.lines = all(".before pre div").length;""",
        )
        self.assertIn(seen["boxes"], range(4, 12))
        self.assertEqual(seen["lines"], 3000)
        self.assertLess((self.folder / "page.html").stat().st_size, 2_000_000)

    def test_an_audit_opens_with_a_dot_for_each_figure(self):
        weight = f"w: f32[32, 32] = parameter({json.dumps(NAME, ensure_ascii=False)})"
        graph = f'graph(x: f32[16, 32], {weight}) {{\ny = linear(x, w) @ "{SOURCE}"\nreturn y }}'
        seen = self.browse(
            self.write("layer.graph", graph),
            """seen.tabs = texts("nav button"); seen.names = texts("text.name");
            seen.dots = texts("circle"); seen.keys = all(".key").length;
            seen.options = texts("pre")[0]; seen.elements = all("img, td b").length;""",
            *("--fp8", "rowwise"),
            command="audit",
        )
        self.assertEqual((seen["tabs"][0], seen["tabs"][-1]), ("Rewrites", "Audit"))
        self.assertEqual(seen["names"], [NAME])
        self.assertEqual(len(seen["dots"]), 3 * seen["keys"])
        label, _, percent = seen["dots"][0].rpartition(": ")
        self.assertEqual(label, f"{NAME}, delayed")
        self.assertAlmostEqual(float(percent), 4, delta=0.5)
        self.assertEqual((seen["options"], seen["elements"]), ("--fp8 rowwise", 0))

    def test_names_stay_text_in_the_page(self):
        seen = self.browse(
            self.write("named.graph", NAMED),
            """seen.text = texts("main")[0]; open("Whole graph"); seen.labels = texts("text");
            seen.elements = all("img, b").length;""",
        )
        self.assertIn(SOURCE, seen["text"])
        self.assertIn(f"{NAME}: f32[2]", seen["labels"])
        self.assertEqual(seen["elements"], 0)

    def test_names_stay_text_in_drawings_and_kernels(self):
        graph = self.write("named.graph", NAMED)
        self.call("opt", graph, "-o", "g.svg")
        self.call("opt", graph, "-o", "g.dot")
        by_hand = subprocess.run(
            ["dot", "-Tsvg", self.folder / "g.dot"], capture_output=True, check=True
        )
        for svg in ((self.folder / "g.svg").read_bytes(), by_hand.stdout):
            root = ElementTree.fromstring(svg)
            self.assertIn(f"{NAME}: f32[2]", [text.text for text in root.findall(".//{*}text")])
            self.assertEqual(len(root.findall(".//{*}g[@class='node']")), 4)
        self.call("verify", graph, "--device", "cuda-emu")

    def test_any_bytes_in_a_name_give_a_well_formed_picture(self):
        graph = self.write("a.graph", "graph(`\\001\\377\\n\\357\\277\\277`: f32[2]) { return }")
        self.call("opt", graph, "-o", "g.svg")
        self.assertEqual(len(ElementTree.parse(self.folder / "g.svg").findall(".//{*}text")), 2)

    def test_without_graphviz_nothing_is_written(self):
        flags = ["-o", "g.pb", "--html", "page.html"]
        done = self.call("opt", EXAMPLE, *flags, status=1, env={"PATH": str(self.folder)})
        self.assertIn("needs Graphviz", done.stderr)
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_long_work_shows_progress_only_on_a_terminal(self):
        # The command waits for its input for as long as the test likes.
        os.mkfifo(self.folder / "slow.graph")
        screen, terminal = pty.openpty()
        command = [GRAPHOPT, "print", self.folder / "slow.graph"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal) as child:
            self.assertRegex(os.read(screen, 100), rb"graphopt: loading \(\d+ s\)")
            self.write("slow.graph", NAMED)
        self.assertEqual(child.returncode, 0)
        os.close(terminal)
        self.assertRegex(os.read(screen, 4096), rb"\r +\r$")
        os.close(screen)

        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            self.assertRaises(subprocess.TimeoutExpired, child.wait, 1.5)
            self.write("slow.graph", NAMED)
            self.assertEqual(child.stderr.read(), b"")

    def test_a_mistyped_name_gets_a_suggestion(self):
        graph = self.write("a.graph", "graph(x: f32[2]) { return rleu(x) }")
        rules = self.write(
            "a.rules", "rule my.a exact { match neg(x) where depends_no(x, x) replace x }"
        )
        for args, meant in (
            (["print", graph], "relu"),
            (["rules", "list", "--rules", rules], "depends_on"),
            (["explain", EXAMPLE, "--rule", "delayed_amx"], "fp8.delayed_amax"),
            (["opt", EXAMPLE, "--disable", "flod.*"], "fold.*"),
        ):
            self.assertIn(f"did you mean '{meant}'?", self.call(*args, status=1).stderr)
        far = self.call("explain", EXAMPLE, "--rule", "nothing.like_it", status=1)
        self.assertNotIn("did you mean", far.stderr)

    def test_each_help_has_an_example(self):
        listed = self.call("--help").stdout.partition("Subcommands:")[2].partition("Example")[0]
        commands = re.findall(r"^  (\w+)", listed, re.MULTILINE)
        self.assertIn("opt", commands)
        for command in ("", *commands, "rules list", "rules check", "rules prove"):
            text = self.call(*command.split(), "--help").stdout
            self.assertIn(f"Example:\n  graphopt {command}", text)


if __name__ == "__main__":
    unittest.main()
