// The command line. Exit status: 0 done, 1 failed or refused, 2 wrong usage.
#include <malloc.h>
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <map>
#include <utility>

#include "ir/internal/support/out_of_memory.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

using Command = absl::Status (*)(const Flags&);

// An option whose words are the names of an enum's values.
template <typename Enum>
CLI::Option* AddChoice(CLI::App& app, const std::string& name, Enum& target, Enum last,
                       const std::string& help) {
  std::vector<std::string> words;
  for (int i = 0; i <= static_cast<int>(last); ++i) words.push_back(ToString(static_cast<Enum>(i)));
  const auto set = [&target, words](const std::string& word) {
    target = static_cast<Enum>(std::ranges::find(words, word) - words.begin());
  };
  return app.add_option_function<std::string>(name, set, help)
      ->check(CLI::IsMember(words))
      ->default_str(ToString(target));
}

// An unset shell variable must not pass for a flag that was left out.
CLI::Validator NonEmptyPath() {
  return {[](const std::string& path) { return path.empty() ? "the path is empty" : ""; }, ""};
}

// Every subcommand takes these, so that scripts can pass one set of flags to all.
void AddSharedFlags(CLI::App& app, Flags& flags) {
  constexpr int kMaxThreads = 1024;
  AddChoice(app, "--device", flags.run.device, Device::kReference, "Where to run");
  app.add_flag("--freeze", flags.optimize.freeze, "Let opt fold parameters into constants");
  AddChoice(app, "--numerics", flags.optimize.numerics, Numerics::kLossy,
            "The weakest promise that a rule may make");
  app.add_option("--threads", flags.run.threads, "Threads for the cpu device")
      ->check(CLI::Range(1, kMaxThreads));
  app.add_option("--sm", flags.run.compute_capability, "The GPU to plan for or emulate")
      ->check(CLI::Range(75, 999))
      ->capture_default_str();
  app.add_option("--rules", flags.rule_files, "A file of more rules; may be repeated")
      ->allow_extra_args(false)
      ->check(NonEmptyPath())
      ->type_name("FILE");
  app.add_option("--only", flags.optimize.only, "Use only these rules; may be repeated")
      ->allow_extra_args(false)
      ->type_name("GLOB");
  app.add_option("--disable", flags.optimize.disable, "Leave out these rules; may be repeated")
      ->allow_extra_args(false)
      ->type_name("GLOB");
  app.add_option("--inputs", flags.inputs, "A safetensors file of inputs")
      ->check(NonEmptyPath())
      ->type_name("FILE");
  app.add_option_function<uint64_t>(
      "--seed",
      [&flags](uint64_t seed) {
        flags.seed = flags.run.seed = seed;
        flags.has_seed = true;
      },
      "The seed of random ops, and without --inputs of the inputs");
}

void AddFp8Flags(CLI::App& app, Flags& flags) {
  Fp8Options& fp8 = flags.fp8;
  CLI::Option* recipe = AddChoice(app, "--fp8", fp8.recipe, Fp8Options::kLastRecipe,
                                  "Turn linear layers into FP8 matmuls, by this recipe");
  recipe->transform(
      [](const std::string& word) { return word == "tensorwise" ? "current" : word; });
  recipe->default_str("")->group("FP8")->each(
      [&](const std::string&) { flags.convert_to_fp8 = true; });
  const auto globs = [&](const char* name, std::vector<std::string>& target, const char* help) {
    return app.add_option(name, target, Cat(help, "; may be repeated"))
        ->allow_extra_args(false)
        ->type_name("GLOB");
  };
  // An option of another recipe must not pass for one that had an effect.
  const auto only_for = [recipe](Fp8Options::Recipe wanted) {
    return [=](const std::string&) -> std::string {
      const bool fits = recipe->empty() || recipe->results().back() == ToString(wanted);
      return fits ? "" : Cat("only for --fp8 ", wanted);
    };
  };
  const auto delayed = only_for(Fp8Options::Recipe::kDelayed);
  for (CLI::Option* option : {
           AddChoice(app, "--fp8-format", fp8.format, Fp8Options::Format::kHybrid,
                     "hybrid gives gradients e5m2, as auto does for delayed and current"),
           globs("--fp8-only", fp8.only, "Convert only these layers"),
           globs("--fp8-skip", fp8.skip, "Leave these layers as they are"),
           globs("--fp8-gradient", fp8.gradient_inputs,
                 "What depends on these inputs is a gradient, as with tangent*"),
           app.add_flag("--fp8-keep-weight-gradients", fp8.keep_weight_gradients,
                        "Leave the products that give the weights' gradients as they are"),
           app.add_option("--fp8-margin", fp8.margin, "delayed: powers of two of headroom")
               ->check(CLI::Range(0, Fp8Options::kMaxMargin))
               ->check(delayed)
               ->capture_default_str(),
           app.add_option("--fp8-history", fp8.history_length, "delayed: how many amaxes to keep")
               ->check(CLI::Range(1, Fp8Options::kMaxHistoryLength))
               ->check(delayed)
               ->capture_default_str(),
           AddChoice(app, "--fp8-amax", fp8.amax_algorithm, Fp8Options::AmaxAlgorithm::kMostRecent,
                     "delayed: which of them sets the scale")
               ->check(delayed),
           AddChoice(app, "--fp8-mx-rounding", fp8.mx_rounding, Fp8Options::MxRounding::kFloor,
                     "mxfp8: how a block's scale is rounded")
               ->check(only_for(Fp8Options::Recipe::kMxfp8)),
       }) {
    option->needs(recipe)->group("FP8");
  }
  app.add_flag("--fp8-store-weights", flags.store_fp8_weights,
               "Replace fixed weights by their FP8 data and scales")
      ->group("FP8");
}

void PrepareForLimits() {
  // A limit on the size of files is then an error of the write, as a full disk is.
  std::signal(SIGXFSZ, SIG_IGN);
  // Otherwise each thread's own heap takes 64 MiB of address space, until none is left.
  if (rlimit space{}; ::getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY)
    ::mallopt(M_ARENA_MAX, 1);
}

int Finish(absl::Status status) {
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    status.Update(absl::DataLossError("cannot write to standard output"));
  if (!status.ok()) WriteMessage(Cat(status.message()));
  return status.ok() ? 0 : 1;
}

int Main(int argc, char** argv) {
  Flags flags;
  std::map<const CLI::App*, Command> commands;
  CLI::App app("Rewrites PyTorch graphs by checked rules, and runs them on fused kernels.",
               "graphopt");
  app.footer("Example:\n  graphopt opt model.pt2 -o model.pb --html report.html");
  app.set_version_flag("--version", "graphopt " GRAPHOPT_VERSION);
  // Not required here, so that a word that is no subcommand is named in the error.
  app.require_subcommand(0, 1);
  const auto add = [&](CLI::App& parent, const char* name, Command command, const char* help,
                       const char* example) {
    CLI::App* sub =
        parent.add_subcommand(name, help)->footer(Cat("Example:\n  graphopt ", example));
    AddSharedFlags(*sub, flags);
    if (&parent == &app) {
      sub->add_option("IN", flags.input, "A .pt2, .pb, .graph or .trace file")->required();
      AddFp8Flags(*sub, flags);
    }
    commands[sub] = command;
    return sub;
  };

  CLI::App* opt =
      add(app, "opt", Opt, "Rewrite a graph", "opt model.pt2 -o model.pb --report report.json");
  opt->callback([&] { flags.lists_fp8 = true; });
  opt->add_option("-o,--output", flags.output,
                  "Where to write it: .pb, .graph or .pt2, or a picture as .dot or .svg")
      ->check(NonEmptyPath())
      ->type_name("FILE");
  opt->add_option("--html", flags.html, "Where to write a page that shows each rewrite")
      ->check(NonEmptyPath())
      ->type_name("FILE");
  opt->add_option("--report", flags.report, "Where to write a JSON report")
      ->check(NonEmptyPath())
      ->type_name("FILE");

  CLI::App* run = add(app, "run", Run, "Rewrite a graph and run it",
                      "run model.pt2 --inputs in.safetensors --outputs out.safetensors");
  run->add_option("--outputs", flags.results, "Where to write the results, as safetensors")
      ->check(NonEmptyPath())
      ->type_name("FILE");
  run->add_option("--steps", flags.steps, "How often to run, each time from the last one's state")
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 48))
      ->capture_default_str();
  run->add_option("--state-in", flags.state_in, "A state file to start from")
      ->check(NonEmptyPath())
      ->type_name("FILE");
  run->add_option("--state-out", flags.state_out, "Where to write the state after the last step")
      ->check(NonEmptyPath())
      ->type_name("FILE");
  run->add_flag("--print-steps", flags.print_steps,
                "After each step, print the outputs that have one element");

  CLI::App* verify =
      add(app, "verify", VerifyCommand,
          "Compare the rewritten graph on a device with the original on the reference",
          "verify model.pt2 --bisect");
  verify->add_flag("--bisect", flags.bisect, "Name the first rewrite that changes the results");
  verify
      ->add_option_function<double>(
          "--tolerance", [&](double value) { flags.tolerance = value; },
          "The relative error allowed in every result")
      ->check(CLI::NonNegativeNumber);

  CLI::App* plan = add(app, "plan", Plan, "Show the steps that run would take; needs no GPU",
                       "plan model.pt2 --device cuda");

  CLI::App* bench =
      add(app, "bench", Bench, "Rewrite a graph and time its runs", "bench model.pt2 --per-step");
  bench->add_flag("--per-step", flags.bench.per_step, "Also time each step, and a plain copy");
  bench
      ->add_option("--runs", flags.bench.runs, "How many runs to time; by default about a second's")
      ->check(CLI::Range(1, 1'000'000));

  CLI::App* audit = add(app, "audit", AuditCommand, "Show where FP8 is safe and worth it",
                        "audit model.pt2 --fp8 rowwise --inputs batch.safetensors");
  audit->get_option("--fp8")->required();
  audit
      ->add_option_function<double>(
          "--tolerance", [&](double value) { flags.tolerance = value; },
          "The relative error above which a layer is inaccurate; by default 0.15")
      ->check(CLI::Range(0.0, 1.0));
  audit->add_option("--steps", flags.steps, "How often to run, each time from the last one's state")
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 48))
      ->capture_default_str();
  audit->add_option("--html", flags.html, "Where to write a page with plots")
      ->check(NonEmptyPath())
      ->type_name("FILE");

  for (CLI::App* sub : {plan, bench, audit}) sub->add_flag("--json", flags.json, "As JSON");
  for (CLI::App* sub : {run, plan, bench})
    sub->add_flag("--no-opt", flags.no_opt, "Only lower the graph");

  add(app, "print", Print, "Show a graph as text", "print model.pt2")
      ->add_flag("--weights", flags.weights, "With the weights, as a .graph file has them");

  CLI::App* explain =
      add(app, "explain", ExplainCommand, "Show where a rule fired, and why not elsewhere",
          "explain model.pt2 --rule fp8.delayed_amax");
  explain->add_option("--rule", flags.rule, "The rule's name")->required();
  explain->add_option("--misses", flags.misses, "How many misses to show")->capture_default_str();

  CLI::App* rules = app.add_subcommand("rules", "List, check or prove rules")
                        ->require_subcommand(1)
                        ->footer("Example:\n  graphopt rules list");
  add(*rules, "list", ListRules, "List the rules", "rules list --only 'fp8.*' --text")
      ->add_flag("--text", flags.text, "With each rule's text");
  add(*rules, "check", CheckRulesCommand,
      "Test the rules of --rules, or else the built-in ones, against their promises",
      "rules check --rules my.rules");
  add(*rules, "prove", ProveRulesCommand,
      "Prove the rules of --rules, or else the built-in ones; needs Z3",
      "rules prove --rules my.rules")
      ->add_flag("--json", flags.json, "As JSON");

  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError::Subcommand(1);
    if (flags.tolerance && std::isnan(*flags.tolerance))
      throw CLI::ValidationError("--tolerance", "not a number");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? Finish(absl::OkStatus()) : 2;
  }
  for (const std::string& output :
       {flags.output, flags.report, flags.html, flags.results, flags.state_out})
    LeaveRoomFor(output);
  absl::Status status = CheckDestinations(flags);
  for (const auto& [sub, command] : commands) {
    if (status.ok() && sub->parsed()) status = command(flags);
  }
  return Finish(std::move(status));
}

}  // namespace

}  // namespace graphopt::cli

int main(int argc, char** argv) try {
  graphopt::cli::PrepareForLimits();
  return graphopt::cli::Main(argc, argv);
} catch (const std::bad_alloc&) {
  return graphopt::cli::Finish(graphopt::OutOfMemory());
}
