//! Sluice against the real kube-proxy, behind generated firewalls.
//!
//! Two clusters share one API server, and have the same names and addresses. One runs Sluice, and
//! the other kube-proxy, in the same mode. Each case puts the same rules on both nodes. The same
//! clients then dial the same frontends, and must meet the same backends, source addresses,
//! refusals and silences. In some cases a pod is repeating its flows, and sending unanswered
//! datagrams, while the rules come. Sluice may then take a second to notice.
//!
//! `SEED=N` plays other cases.

mod case;
mod observe;
mod path;
mod referee;
mod rule;
mod shrink;
mod world;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use lab::{Family, KubeProxyMode, Network, Proxy, eventually, twins};
use libtest_mimic::{Arguments, Trial};

use crate::{
    case::Setting,
    observe::QUESTIONS_OF_A_LONG_FLOW,
    referee::{PATIENCE, Referee},
    rule::Iptables::{self, Legacy, Nft},
    shrink::shrink,
};

const BRIDGE: Network = Network::Bridge { netfilter: true };

/// A series ends once this many of its cases have failed.
const MOST_FAILURES: usize = 3;

#[derive(Clone, Copy)]
struct Series {
    setting: Setting,
    proxy: Proxy,
    cases: usize,
    /// In how many of them flows are repeated.
    repeating: usize,
}

const fn series(network: Network, iptables: Iptables, proxy: Proxy, cases: usize) -> Series {
    Series {
        setting: Setting {
            network,
            iptables,
            mode: KubeProxyMode::Iptables,
        },
        proxy,
        cases,
        repeating: 0,
    }
}

const fn reusing(network: Network, iptables: Iptables, cases: usize, repeating: usize) -> Series {
    Series {
        repeating,
        ..series(network, iptables, Proxy::SLUICE, cases)
    }
}

const fn in_nftables_mode(mut series: Series) -> Series {
    series.setting.mode = KubeProxyMode::Nftables;
    series
}

const EVERYDAY: &[Series] = &[
    reusing(Network::Routed, Nft, 16, 5),
    series(BRIDGE, Legacy, Proxy::SLUICE_ESTABLISHED, 14),
];

const LONG: &[Series] = &[
    reusing(Network::Routed, Nft, 400, 60),
    series(Network::Routed, Legacy, Proxy::SLUICE_ESTABLISHED, 300),
    series(BRIDGE, Nft, Proxy::SLUICE_ESTABLISHED, 400),
    reusing(BRIDGE, Legacy, 300, 60),
    reusing(Network::Vxlan, Nft, 400, 60),
    series(Network::Vxlan, Legacy, Proxy::SLUICE_ESTABLISHED, 200),
    // kube-proxy must agree with itself, or the cases leave something to chance.
    series(Network::Routed, Nft, Proxy::IPTABLES, 60),
    series(BRIDGE, Legacy, Proxy::IPTABLES, 60),
    series(Network::Vxlan, Nft, Proxy::IPTABLES, 60),
    in_nftables_mode(reusing(Network::Routed, Nft, 200, 20)),
];

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    if !arguments.list
        && let Err(error) = lab::confine()
    {
        return lab::exit_code(Err(error));
    }
    let trial = |(n, &series): (usize, &Series)| {
        let Series {
            setting:
                Setting {
                    network,
                    iptables,
                    mode,
                },
            proxy,
            cases,
            ..
        } = series;
        let name = format!(
            "firewalls::{network}::{proxy}::{}_mode::{}::{cases}_cases",
            mode.name(),
            iptables.name()
        );
        let play = move || agrees_with_kube_proxy(series, n).map_err(|it| format!("{it:#}").into());
        Trial::test(name, play).with_ignored_flag(n >= EVERYDAY.len())
    };
    let trials = EVERYDAY.iter().chain(LONG).enumerate().map(trial);
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn agrees_with_kube_proxy(series: Series, number: usize) -> Result<()> {
    let first = 100_000 * twins::seed()? + 1000 * number;
    let referee = Referee::new(series.setting, series.proxy)?;
    let (mut flows, mut failures) = (0, Vec::new());
    for seed in first..first + series.cases {
        let case = referee.case(seed, seed - first < series.repeating);
        let probes = referee.probes(&case);
        flows += probes.len();
        if let Some(difference) = referee.play(&case, probes, &PATIENCE)? {
            failures.push(shrink(&referee, case, difference)?.to_string());
        }
        if failures.len() == MOST_FAILURES {
            break;
        }
    }
    ensure!(failures.is_empty(), "\n{}", failures.join("\n"));
    let barred = referee.flows_barred.get();
    ensure!(barred > 0, "no rule barred any flow");
    print!("{flows} flows alike, {barred} of them barred, ");
    if referee.reuses() {
        let (all, under_rules) = (referee.flows_reused()?, referee.reused_under_rules.get());
        print!("{all} verdicts reused, {under_rules} of them under a case's rules, ");
        ensure!(under_rules > 0, "every case's rules turned reuse off");
        let barred = referee.streams_barred.get();
        print!("{barred} of {} unanswered flows barred, ", series.repeating);
        ensure!(barred > 0, "no rule barred an unanswered flow");
    }
    if series.proxy != Proxy::IPTABLES {
        let packets = referee.worlds[0].node().counter("shortcut_tc")?;
        let least = u64::try_from(series.cases * QUESTIONS_OF_A_LONG_FLOW / 2)?;
        ensure!(
            packets >= least,
            "only {packets} packets took the fast path"
        );
        print!("{packets} packets on the fast path, ");
    }
    Family::BOTH.into_iter().try_for_each(|family| {
        eventually("every path is answered once the rules are gone", || {
            referee.all_are_answered(family)
        })
    })
}
