//! `cargo xtask`: each command works alone, and installs what it lacks.

mod process;
mod setup;
mod tasks;
#[expect(dead_code, reason = "`embed` is for the build scripts")]
#[path = "../../proxy-ebpf/toolchain.rs"]
mod toolchain;

use std::process::ExitCode;

use clap::Parser;

/// Builds, tests, demonstrates and benchmarks Sluice, installing what that needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the BPF toolchain, and build nothing
    Setup {
        /// Also install what every test needs (needs root)
        #[arg(long)]
        tests: bool,
    },
    /// Build target/release/sluice
    Build,
    /// Run the unit tests and the lab's scenarios (needs root)
    Test {
        /// Run only the tests whose names contain this, such as `vxlan::sluice_all::v6`
        filter: Option<String>,
        /// Also run the tests that take many minutes
        #[arg(long)]
        long: bool,
    },
    /// Run rustfmt, clippy and shellcheck
    Lint,
    /// Show Sluice at work in a two-node cluster made of namespaces (needs root)
    Demo {
        /// End in a shell on one of the nodes, with kubectl and sluice
        #[arg(long)]
        keep: bool,
    },
    /// Measure Sluice beside kube-proxy (needs root)
    #[command(disable_help_flag = true)]
    Bench {
        /// Options for the benchmark; `--help` lists them
        #[arg(allow_hyphen_values = true)]
        options: Vec<String>,
    },
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Setup { tests } => tasks::setup(tests),
        Task::Build => tasks::build(),
        Task::Test { filter, long } => tasks::test(filter.as_deref(), long),
        Task::Lint => tasks::lint(),
        Task::Demo { keep } => tasks::run_in_lab("demo", keep.then_some("--keep")),
        Task::Bench { options } => tasks::run_in_lab("bench", options),
    };
    if let Err(error) = result {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
