//! What a node pays for Sluice: the maps' memory, an idle agent, pod teardown, and a migration.

#[expect(dead_code, reason = "it is the control plane's benchmark's")]
#[path = "../control/usage.rs"]
mod usage;

use std::{
    fs,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use clap::Parser;
use lab::{Cluster, Family, Frontend, Machine, Network, Node, Proxy, Service, Source};
use serde_json::Value;

const MAPS: &str = "/sys/fs/bpf/sluice/maps";
const MIB: f64 = 1_048_576.0;

/// Measures the maps' memory, an idle agent's CPU time, pod teardown, and a migration.
#[derive(Parser)]
struct Options {
    /// The pairs of devices beside which the agent idles
    #[arg(long, default_value_t = 125)]
    pairs: u8,
    /// Measure only the idle agent
    #[arg(long)]
    idle: bool,
    /// The flows that are carried over
    #[arg(long, default_value_t = 50_000, value_parser = clap::value_parser!(u32).range(..=50_000))]
    flows: u32,
}

fn main() -> ExitCode {
    let options = Options::parse();
    lab::exit_code(lab::confine().and_then(|()| measure(&options)))
}

fn measure(options: &Options) -> Result<()> {
    let cluster = Cluster::new(Network::Routed, &[Proxy::SLUICE], Source::Manifests)?;
    let node = cluster.node(0);
    if options.idle {
        return idle(node, options.pairs);
    }
    println!("| `--max-flows` | Empty maps, MiB |\n|---|---|");
    for flows in [1 << 16, 1 << 20, 1 << 19] {
        node.agent.stop()?;
        node.agent.start_with(&[&format!("--max-flows={flows}")])?;
        let mut bytes = 0.0;
        for map in node.run(&format!("ls {MAPS}"))?.lines() {
            bytes += number(&show(node, map)?, "bytes_memlock")?;
        }
        println!("| {flows} | {:.0} |", bytes / MIB);
    }
    teardown(node)?;
    idle(node, options.pairs)?;
    migration(&cluster, options.flows)?;
    entries(node)
}

fn show(node: &Node, map: &str) -> Result<Value> {
    let shown = node.run(&format!("bpftool -j map show pinned {MAPS}/{map}"))?;
    Ok(serde_json::from_str(&shown)?)
}

fn number(of: &Value, field: &str) -> Result<f64> {
    of[field]
        .as_f64()
        .with_context(|| format!("no {field} in {of}"))
}

/// The kernel waits for an RCU grace period for each TCX hook of a device that it removes.
fn teardown(node: &Node) -> Result<()> {
    println!(
        "\n| Programs | 1 CNI DEL, ms | 10 side by side | 1 namespace | 10 namespaces | 50 veths at once |\n\
         |---|---|---|---|---|---|"
    );
    // A CNI plugin deletes the pod's end of the veth.
    let by_cni = |pods: Vec<Machine>| {
        thread::scope(|scope| {
            let delete = |pod| scope.spawn(move || Machine::ip(pod, "link delete eth0"));
            let calls: Vec<_> = pods.iter().map(delete).collect();
            (calls.into_iter()).try_for_each(|call| call.join().expect("a deletion panicked"))
        })
    };
    let by_namespace = |pods: Vec<Machine>| {
        drop(pods);
        node.enter(|| {
            let is_left = |line: &str| line.trim_start().starts_with("gone");
            while fs::read_to_string("/proc/thread-self/net/dev")?
                .lines()
                .any(is_left)
            {
                thread::sleep(Duration::from_millis(1));
            }
            // The kernel has finished once it lets another link change.
            node.ip("link set lo up")
        })
    };
    let at_once = |_pods: Vec<Machine>| node.ip("link delete group 7");
    let time = |count: u8, delete: &dyn Fn(Vec<Machine>) -> Result<()>| {
        let add = |n| {
            let pod = Machine::new("pod", node.addresses())?;
            let netns = pod.netns();
            node.ip(&format!(
                "link add gone{n} up group 7 type veth peer name eth0 netns {netns}"
            ))?;
            anyhow::Ok(pod)
        };
        let times = (0..5).map(|_| {
            let pods = (0..count).map(add).collect::<Result<_>>()?;
            // The agent attaches meanwhile.
            thread::sleep(Duration::from_millis(500 + 50 * u64::from(count)));
            let start = Instant::now();
            delete(pods)?;
            Ok(start.elapsed().as_millis())
        });
        let mut times = times.collect::<Result<Vec<_>>>()?;
        times.sort_unstable();
        anyhow::Ok(times[times.len() / 2])
    };
    let row = |programs| {
        println!(
            "| {programs} | {} | {} | {} | {} | {} |",
            time(1, &by_cni)?,
            time(10, &by_cni)?,
            time(1, &by_namespace)?,
            time(10, &by_namespace)?,
            time(50, &at_once)?
        );
        anyhow::Ok(())
    };
    node.agent.stop()?;
    row("None, as under kube-proxy")?;
    node.agent.start_with(&["--prefer-clsact"])?;
    row("`clsact`")?;
    node.agent.stop()?;
    node.sluice("cleanup")?;
    node.agent.start_with(&["--max-flows=524288"])?;
    row("TCX")
}

fn idle(node: &Node, pairs: u8) -> Result<()> {
    const SPAN: Duration = Duration::from_secs(20);
    let add = |n| format!("link add near{n} type veth peer name far{n}\n");
    node.ip(&(0..pairs).map(add).collect::<String>())?;
    thread::sleep(Duration::from_secs(3));
    let cpu_time = || usage::cpu_time(node.agent.pid()?);
    let before = cpu_time()?;
    thread::sleep(SPAN);
    let share = cpu_time()?.saturating_sub(before).div_duration_f64(SPAN);
    println!(
        "\nIdle beside {} devices, the agent takes {:.2}% of a CPU. Its memory peaked at {:.1} MiB.",
        2 * u16::from(pairs),
        share * 100.0,
        usage::peak_memory(node.agent.pid()?)?
    );
    Ok(())
}

fn migration(cluster: &Cluster, flows: u32) -> Result<()> {
    let (node, server) = (cluster.node(0), &cluster.outside_server);
    let web = Service::new("web", Family::V4)
        .exposed()
        .backends(&[server]);
    cluster.apply(&web)?;
    cluster.settle_in(Family::V4)?;
    cluster.send_crowd(web.at(Frontend::NodePort(0)), flows)?;
    thread::sleep(Duration::from_secs(1));
    let count = node.sluice_json("flows")?.as_array().map_or(0, Vec::len);
    node.agent.upgrade(&["--max-flows=600000"])?;
    let log = node.agent.log();
    let report = log
        .lines()
        .rev()
        .find_map(|line| line.split_once("carried the flows over"));
    println!(
        "\nWith {count} flows: carried over{}.",
        report.context("no migration")?.1
    );
    Ok(())
}

/// Fills each map that grows with made-up entries, which spoils the node.
fn entries(node: &Node) -> Result<()> {
    const SAMPLE: u16 = 4000;
    node.agent.stop()?;
    println!("\n| Map | Capacity | Bytes per entry |\n|---|---|---|");
    for map in "frontends addresses services service_names backends endpoints targets flows claims"
        .split(' ')
    {
        let before = show(node, map)?;
        let filler = |field, less| {
            anyhow::Ok(
                "255 ".repeat(usize::try_from(before[field].as_u64().context(field)?)? - less),
            )
        };
        let (key, value) = (filler("bytes_key", 2)?, filler("bytes_value", 0)?);
        let update = |n: u16| {
            let [low, high] = n.to_le_bytes();
            format!("map update pinned {MAPS}/{map} key {low} {high} {key} value {value}\n")
        };
        let mut batch = std::process::Command::new("bpftool");
        node.output(
            batch.args(["batch", "file", "-"]),
            &(0..SAMPLE).map(update).collect::<String>(),
        )?;
        let grown = number(&show(node, map)?, "bytes_memlock")? - number(&before, "bytes_memlock")?;
        println!(
            "| `{map}` | {} | {:.0} |",
            before["max_entries"],
            grown / f64::from(SAMPLE)
        );
    }
    Ok(())
}
