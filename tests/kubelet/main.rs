//! The commands of `docs/install.md` and `docs/moving.md`, on nodes with real kubelets and a whole
//! control plane.

mod calico;
mod cgroups;
mod cluster;
mod control_plane;
mod guest;
mod images;
#[path = "../kernels/initramfs.rs"]
mod initramfs;
mod ipvs;
mod journeys;
#[path = "../packaging/manual.rs"]
mod manual;
mod moves;
mod node;
#[path = "../../xtask/src/oci.rs"]
mod oci;
mod plugin;
mod teardown;
mod traffic;
#[path = "../kernels/vm.rs"]
mod vm;
mod workloads;

use std::{env, process::ExitCode};

use anyhow::{Result, anyhow};
use libtest_mimic::{Arguments, Trial};
use nix::sys::signal::{SigSet, Signal};

use crate::{
    cluster::Cluster,
    node::Kind::{self, CgroupV1, CgroupV2, Guest},
};

fn main() -> ExitCode {
    if env::args().nth(1).is_some_and(|role| role == "in-pod") {
        return lab::exit_code(in_pod());
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    if !arguments.list
        && let Err(error) = lab::confine()
    {
        return lab::exit_code(Err(error));
    }
    let (two, three) = (&[CgroupV1; 2], &[CgroupV1; 3]);
    let trials = vec![
        trial("install_upgrade_and_uninstall", two, journeys::lifetime),
        trial("lifetime_on_cgroup_v2", &[CgroupV2; 2], journeys::lifetime),
        trial("nodes_move_over_and_back", three, moves::over_and_back),
        trial(
            "kube_proxy_serves_however_sluice_leaves",
            three,
            moves::every_way_out,
        ),
        trial(
            "felix_keeps_its_dataplane",
            two,
            calico::felix_sees_no_change,
        ),
        trial("ipvs_drains", &[Guest, CgroupV1], ipvs::drains),
        trial(
            "pods_come_and_go_as_fast",
            two,
            teardown::is_not_slowed_much,
        ),
        trial("the_plugin_asks_the_agents", two, plugin::asks_the_agents),
    ];
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn trial(name: &str, nodes: &'static [Kind], journey: fn(&Cluster) -> Result<()>) -> Trial {
    let test = move || {
        println!();
        let cluster = Cluster::start(nodes)?;
        journey(&cluster).map_err(|error| anyhow!("{error:#}\n{}", cluster.describe()))
    };
    let name = format!("kubelet::{name}");
    Trial::test(name, move || {
        test().map_err(|error| format!("{error:#}").into())
    })
    .with_ignored_flag(true)
}

/// A pod's sandbox runs this too, with no arguments of its own.
fn in_pod() -> Result<()> {
    if env::args().nth(2).is_some_and(|role| role == "as-a-server") {
        return traffic::serve();
    }
    // A container's first process would ignore it.
    let end = SigSet::from(Signal::SIGTERM);
    end.thread_block()?;
    Ok(end.wait().map(drop)?)
}
