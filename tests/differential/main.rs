//! Sluice against the real kube-proxy, on generated Services.
//!
//! Three clusters share one API server, and have the same names and addresses. One runs Sluice,
//! and the others kube-proxy's two modes. The same clients dial the same frontends in each, and
//! must meet the same backends, source addresses, refusals and silences.
//!
//! `SEED=N` plays other cases.

mod allowed;
mod case;
mod manifests;
mod observe;
mod path;
mod referee;
mod settings;
mod shrink;
mod world;

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use lab::{Network, Proxy, twins};
use libtest_mimic::{Arguments, Trial};
use serde_json::json;

use crate::{
    allowed::ALLOWANCES,
    case::{Case, Cut},
    path::{Client, Door, Path},
    referee::Referee,
    shrink::shrink,
};

const BRIDGE: Network = Network::Bridge { netfilter: true };

/// The proxies start anew for each batch, with other settings.
#[derive(Clone, Copy)]
struct Series {
    network: Network,
    sluice: Proxy,
    batches: usize,
    cases_each: usize,
}

const fn series(network: Network, sluice: Proxy, batches: usize, cases_each: usize) -> Series {
    Series {
        network,
        sluice,
        batches,
        cases_each,
    }
}

const EVERYDAY: &[Series] = &[
    series(Network::Routed, Proxy::SLUICE_ALL, 2, 9),
    series(BRIDGE, Proxy::SLUICE, 2, 9),
];

const LONG: &[Series] = &[
    series(Network::Routed, Proxy::SLUICE, 8, 50),
    series(Network::Routed, Proxy::SLUICE_ALL, 8, 50),
    series(BRIDGE, Proxy::SLUICE_OFF, 8, 50),
    series(BRIDGE, Proxy::SLUICE_ALL, 8, 50),
    series(Network::Vxlan, Proxy::SLUICE, 4, 50),
    series(Network::Vxlan, Proxy::SLUICE_ALL, 4, 50),
];

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    if !arguments.list
        && let Err(error) = lab::confine()
    {
        return lab::exit_code(Err(error));
    }
    let mut trials = vec![
        trial("allowances_are_documented", allowances_are_documented),
        trial(
            "wrong_setting_is_caught_and_shrunk",
            wrong_setting_is_caught_and_shrunk,
        ),
    ];
    let mut first_batch = 0;
    for (n, &series) in EVERYDAY.iter().chain(LONG).enumerate() {
        let Series {
            network,
            sluice,
            batches,
            cases_each,
        } = series;
        let name = format!("{network}::{sluice}::{}_cases", batches * cases_each);
        let play = move || agrees_with_kube_proxy(series, first_batch);
        trials.push(trial(&name, play).with_ignored_flag(n >= EVERYDAY.len()));
        first_batch += batches;
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn trial(name: &str, play: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(format!("differential::{name}"), || {
        play().map_err(|error| format!("{error:#}").into())
    })
}

fn agrees_with_kube_proxy(series: Series, first_batch: usize) -> Result<()> {
    let first_batch = first_batch + 1000 * twins::seed()?;
    let mut referee = Referee::new(series.network, series.sluice)?;
    for batch in first_batch..first_batch + series.batches {
        referee.configure(settings::of_batch(batch, series.network))?;
        let cases = (0..series.cases_each)
            .map(|n| Case::new(1000 * batch + n))
            .collect::<Vec<_>>();
        let differences = referee.play(&cases, |_| true)?;
        let count = differences.len();
        if let Some(smallest) = shrink(&referee, &cases, differences)? {
            bail!(
                "{count} paths differ with {}. One of them, shrunk:\n{smallest}",
                referee.settings()
            );
        }
    }
    print!("{} paths alike, ", referee.paths_compared.get());
    Ok(())
}

/// Sluice alone is told to serve NodePorts on other addresses.
fn wrong_setting_is_caught_and_shrunk() -> Result<()> {
    let mut referee = Referee::new(Network::Routed, Proxy::SLUICE_OFF)?;
    referee.configure(json!({ "nodePortAddresses": ["primary"] }))?;
    let elsewhere = json!({ "nodePortAddresses": ["10.0.0.0/8", "fd00:10::/32"] });
    referee.sluice().restart(&elsewhere)?;

    let cases = (0..8)
        .map(|seed| Case::new(seed).up_to(0))
        .collect::<Vec<_>>();
    let from_outside = |path: &Path| (path.client, path.door) == (Client::Outside, Door::NodePort);
    let differences = referee.play(&cases, from_outside)?;
    let smallest = shrink(&referee, &cases, differences)?.context("no difference was found")?;
    let is_bare = smallest.case.cuts() == [Cut::Choice("NodePorts".to_owned())];
    ensure!(is_bare, "more is left than a plain NodePort:\n{smallest}");
    Ok(())
}

fn allowances_are_documented() -> Result<()> {
    let page = include_str!("../../docs/compatibility.md");
    let section = page
        .split("\n## ")
        .find(|it| it.starts_with("New connections"));
    let rows = section.context("the page has no such section")?.lines();
    let cases = rows.filter_map(|row| row.strip_prefix("| ")?.split(" | ").next());
    let documented: Vec<_> = cases.skip(1).collect();
    let allowed: Vec<_> = ALLOWANCES.iter().map(|allowance| allowance.case).collect();
    ensure!(
        documented == allowed,
        "the page lists {documented:#?}\nthe test allows {allowed:#?}"
    );
    Ok(())
}
