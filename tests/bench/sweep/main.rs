//! The conntrack sweeper beside `conntrack -D` and kube-proxy, and a change beside many flows.

mod node;
mod reselect;

use std::{
    process::{Command, ExitCode},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::Parser;
use comfy_table::{Table, presets::ASCII_MARKDOWN};
use lab::{Family, Proxy, within};

use self::node::Rig;

/// Stale entries, among twice as many.
const LARGE: u32 = 100_000;
const AT_START: u32 = 30_000;
const FLOWS: u32 = 500_000;
const FLAPS: u32 = 20;

const SWEEPS: &str =
    r#"kubeproxy_conntrack_reconciler_sync_duration_seconds_count{ip_family="IPv4"}"#;
const SWEEP_TIME: &str =
    r#"kubeproxy_conntrack_reconciler_sync_duration_seconds_sum{ip_family="IPv4"}"#;
const SYNCS: &str = r#"kubeproxy_sync_proxy_rules_duration_seconds_count{ip_family="IPv4"}"#;
const SYNC_TIME: &str = r#"kubeproxy_sync_proxy_rules_duration_seconds_sum{ip_family="IPv4"}"#;

/// Measures the conntrack sweeper.
#[derive(Parser)]
struct Options {
    /// Leave out kube-proxy, which takes longest
    #[arg(long)]
    without_kube_proxy: bool,
    /// Measure only how soon a UDP flow leaves a removed backend
    #[arg(long)]
    only_reselection: bool,
    /// Measure only the sync for one endpoint
    #[arg(long)]
    only_sync: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    lab::exit_code(lab::confine().and_then(|()| measure(&options)))
}

fn measure(options: &Options) -> Result<()> {
    if options.only_sync {
        let times = flaps(&Rig::new(Proxy::SLUICE_ALL, Family::V4)?)?;
        let [alone, crowded] = times.map(|(seconds, _)| Duration::from_secs_f64(seconds));
        println!("One endpoint's sync takes {alone:.1?}, and {crowded:.1?} beside {FLOWS} flows.");
        return Ok(());
    }
    println!("{}\n", reselect::measure()?);
    if options.only_reselection {
        return Ok(());
    }
    compare(options)
}

fn compare(options: &Options) -> Result<()> {
    let rig = Rig::new(Proxy::SLUICE, Family::V4)?;
    let small = after_change(&rig, LARGE / 10)?;
    let large = after_change(&rig, LARGE)?;
    rig.fill(LARGE)?;
    // It prints each entry, which is left out of the race.
    let delete = format!("conntrack -D -d {} >/dev/null", rig.frontend(0).ip());
    let tool = rig.time_sweep(LARGE, || {
        let mut shell = Command::new("sh");
        rig.node().output(shell.args(["-c", &delete]), "").map(drop)
    })?;
    let ours = from_start(&rig)?;
    drop(rig);
    let [alone, crowded] = flaps(&Rig::new(Proxy::SLUICE_ALL, Family::V4)?)?;

    let mut times = table(&["Case", "Seconds", "Extra MiB"]);
    let mut time = |case: &str, seconds: f64, memory: Option<f64>| {
        let memory = memory.map_or_else(String::new, |memory| format!("{memory:.1}"));
        times.add_row([case.to_owned(), format!("{seconds:.4}"), memory]);
    };
    time(
        "10,000 stale of 20,000, from the change",
        small.total,
        Some(small.memory),
    );
    time(
        "100,000 of 200,000, from the change",
        large.total,
        Some(large.memory),
    );
    time("100,000 of 200,000, `conntrack -D`", tool, None);
    time("One endpoint's sync, no flows", alone.0, Some(alone.1));
    time(
        "One endpoint's sync, 500,000 flows",
        crowded.0,
        Some(crowded.1),
    );
    time("30,000 of 60,000, from process start", ours, None);

    let mut targets = table(&["Figure", "Measured", "Target", "Result"]);
    let mut target = |figure: &str, value: f64, bound: &str, limit: f64| {
        let is_met = if bound == "at least" {
            value >= limit
        } else {
            value <= limit
        };
        let result = if is_met { "met" } else { "MISSED" };
        targets.add_row([
            figure,
            &format!("{value:.2}"),
            &format!("{bound} {limit}"),
            result,
        ]);
    };
    target(
        "Speed against `conntrack -D`",
        tool / large.total,
        "at least",
        1.0,
    );
    target(
        "Extra MiB for 100,000 entries",
        large.memory,
        "at most",
        10.0,
    );
    target(
        "Sweep's time for ten times the entries",
        large.own / small.own,
        "at most",
        12.0,
    );
    target(
        "Sync's time beside 500,000 flows",
        crowded.0 / alone.0,
        "at most",
        2.0,
    );
    if !options.without_kube_proxy {
        let theirs = from_start(&Rig::new(Proxy::NFTABLES, Family::V4)?)?;
        time(
            "30,000 of 60,000, kube-proxy from process start",
            theirs,
            None,
        );
        target(
            "Speed from process start against kube-proxy",
            theirs / ours,
            "at least",
            20.0,
        );
    }
    println!("{times}\n\n{targets}");
    Ok(())
}

struct Sweep {
    /// From the request to the API server until the entries have gone.
    total: f64,
    /// As the agent has timed it.
    own: f64,
    memory: f64,
}

fn after_change(rig: &Rig, stale: u32) -> Result<Sweep> {
    rig.fill(stale)?;
    rig.node().agent.start()?;
    let first = await_above(rig, SWEEPS, 0.0).and_then(|()| rig.metric(SWEEP_TIME))?;
    // The sweeper rests after its first sweep, twice as long and at most five seconds.
    thread::sleep(Duration::from_secs_f64((3.0 * first).min(5.0) + 0.2));
    let (sweeps, before) = (rig.metric(SWEEPS)?, rig.metric(SWEEP_TIME)?);
    let (total, memory) =
        rig.with_memory(|| rig.time_sweep(stale, || rig.lead_to(0, &[&rig.new])))?;
    await_above(rig, SWEEPS, sweeps)?;
    Ok(Sweep {
        total,
        own: rig.metric(SWEEP_TIME)? - before,
        memory,
    })
}

fn from_start(rig: &Rig) -> Result<f64> {
    rig.fill(AT_START)?;
    rig.lead_to(0, &[&rig.new])?;
    rig.time_sweep(AT_START, || rig.node().agent.start())
}

/// The median time of a sync that adds or removes one endpoint, and the memory that all take:
/// with no flows, and with many.
fn flaps(rig: &Rig) -> Result<[(f64, f64); 2]> {
    rig.fill(0)?;
    // An eighth of them may be unanswered.
    let room = format!("--max-flows={}", (8 * FLOWS).next_power_of_two());
    rig.node().agent.start_with(&[&room])?;
    let flap = || {
        rig.with_memory(|| {
            let mut times = Vec::new();
            for round in 0..FLAPS {
                let (syncs, before) = (rig.metric(SYNCS)?, rig.metric(SYNC_TIME)?);
                let backends = [&rig.old, &rig.new];
                rig.lead_to(0, &backends[..if round % 2 == 0 { 2 } else { 1 }])?;
                await_above(rig, SYNCS, syncs)?;
                times.push(rig.metric(SYNC_TIME)? - before);
            }
            times.sort_by(f64::total_cmp);
            Ok(times[times.len() / 2])
        })
    };
    rig.cluster.settle_in(Family::V4)?;
    let alone = flap()?;
    let before = rig.node().counter("flows_opened")?;
    rig.cluster.send_crowd(rig.frontend(0), FLOWS)?;
    let opened = rig.node().counter("flows_opened")? - before;
    ensure!(opened >= FLOWS.into(), "only {opened} flows were opened");
    Ok([alone, flap()?])
}

fn await_above(rig: &Rig, series: &str, least: f64) -> Result<()> {
    within(Duration::from_mins(1), series, || {
        ensure!(rig.metric(series)? > least, "it has not risen");
        Ok(())
    })
}

fn table(header: &[&str]) -> Table {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN).set_header(header);
    table
}
