//! Under `--fast-path=policy`, verdicts are reused only while no rule can tell two flows apart.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Flow, Lab, Network, Outcome, Protocol, Proxy, Scenario, eventually, talk};
use proxy_common::node::Clearance;

use super::{
    changes::Changes,
    closed_by_default::{beside_firewalld, beside_ufw},
    flows::Cast,
    routing::beside_kubespan,
};
use crate::support::kernel::settings;

const FLOWS: u16 = 20;

pub fn scenarios() -> Vec<Scenario> {
    let case = |scenario: Scenario| {
        scenario.only(|shape| (shape.network, shape.proxy) == (Network::Routed, Proxy::SLUICE))
    };
    vec![
        case(Scenario::new(
            rule_that_tells_flows_apart_is_named_and_ends_reuse,
        )),
        case(Scenario::new(only_other_programs_commits_end_verdicts)),
        case(Scenario::new(
            client_port_that_a_rule_names_reuses_no_verdict,
        )),
        case(Scenario::new(flow_that_is_routed_by_mark_reuses_no_verdict)).in_one_family(),
        case(Scenario::new(ufw_and_firewalld_leave_reuse_on)).long(),
    ]
}

/// How many of some new flows reuse a verdict.
fn reused(lab: &Lab, cast: &Cast) -> Result<u64> {
    let before = lab.node(0).counter("flows_reused")?;
    for _ in 0..FLOWS {
        cast.pod.ask(Protocol::Tcp, cast.web.cluster_ip())?;
    }
    Ok(lab.node(0).counter("flows_reused")? - before)
}

fn await_reuse(lab: &Lab, cast: &Cast) -> Result<()> {
    eventually("verdicts are reused", || {
        let (reused, obstacles) = (reused(lab, cast)?, obstacles(lab)?);
        ensure!(
            reused > 0 && obstacles == "[]",
            "{reused} are, and status has {obstacles}"
        );
        Ok(())
    })
}

fn obstacles(lab: &Lab) -> Result<String> {
    Ok(lab.node(0).sluice_json("status")?["obstacles"].to_string())
}

fn await_clearance(lab: &Lab, is_it: impl Fn(Clearance) -> bool) -> Result<Clearance> {
    eventually("the agent has cleared the rules", || {
        let clearance = settings(lab.node(0))?.clearance;
        ensure!(
            clearance.checked_at.millis != 0 && is_it(clearance),
            "{clearance:?}"
        );
        Ok(clearance)
    })
}

fn rule_that_tells_flows_apart_is_named_and_ends_reuse(lab: &Lab) -> Result<()> {
    let (node, cast) = (lab.node(0), Cast::with_backend_on(lab, 0)?);
    let is_named = |name: &str| {
        eventually(&format!("status and the log say {name:?}"), || {
            let (json, text) = (obstacles(lab)?, node.sluice("status")?);
            ensure!(json.contains(name) && text.contains(name), "{json}\n{text}");
            ensure!(node.agent.log().contains(name), "the log does not");
            Ok(())
        })?;
        let reused = reused(lab, &cast)?;
        ensure!(reused == 0, "{reused} flows reused a verdict");
        Ok(())
    };
    await_reuse(lab, &cast)?;
    let mut changes = Changes::to(lab, node);
    changes.add("rule", "priority 77 sport 5 table 5")?;
    is_named("priority 77 depends on the source port")?;
    drop(changes);

    await_reuse(lab, &cast)?;
    let mut changes = Changes::to(lab, node);
    changes.chain(
        "filter hook forward priority 0",
        "limit rate over 9999/second drop",
    )?;
    let name = "neighbour0, chain rules, handle 2 depends on a rate";
    is_named(name)?;
    node.agent.stop()?;
    is_named(name)?;
    drop(changes);
    node.agent.start()?;
    await_reuse(lab, &cast)
}

fn only_other_programs_commits_end_verdicts(lab: &Lab) -> Result<()> {
    let cast = Cast::with_backend_on(lab, 0)?;
    // An earlier scenario's last change may be heard of late, so this gets several tries.
    let mut tries = 0;
    let calm = eventually("a sync leaves the epoch alone", || {
        tries += 1;
        let before = await_clearance(lab, |_| true)?;
        lab.publish(
            lab.service(&format!("other-{tries}"))
                .backends(&[&cast.backend]),
        )?;
        let synced = await_clearance(lab, |_| true)?;
        let next = await_clearance(lab, |it| it.checked_at != synced.checked_at)?;
        let after = await_clearance(lab, |it| it.checked_at != next.checked_at)?;
        ensure!(after.epoch == before.epoch, "it has gone up");
        Ok(after)
    })?;
    let mut changes = Changes::to(lab, lab.node(0));
    changes.chain("filter hook forward priority 0", "counter")?;
    await_clearance(lab, |it| it.epoch != calm.epoch).map(drop)
}

/// The rule is meant for servers, but it knows no states, and so it drops replies to that port too.
fn client_port_that_a_rule_names_reuses_no_verdict(lab: &Lab) -> Result<()> {
    const PORT: u16 = 4321;
    let cast = Cast::with_backend_on(lab, 0)?;
    let mut changes = Changes::to(lab, lab.node(0));
    changes.chain(
        "filter hook forward priority 0",
        &format!("udp dport {PORT} drop"),
    )?;
    await_clearance(lab, |it| it.highest_named_port == PORT)?;
    await_reuse(lab, &cast)?;

    let (protocol, to) = (Protocol::Udp, cast.web.cluster_ip());
    for _ in 0..FLOWS {
        cast.pod.ask(protocol, to)?;
    }
    let flow = Flow {
        protocol,
        from_port: PORT,
        to,
    };
    let outcomes = talk(
        cast.pod.open_talks(&[(flow, 1)])?,
        Duration::from_millis(200),
    )?;
    ensure!(outcomes == [[Outcome::TimedOut]], "{outcomes:?}");
    Ok(())
}

/// A flow that the programs own asks the FIB for its route, with no mark.
fn flow_that_is_routed_by_mark_reuses_no_verdict(lab: &Lab) -> Result<()> {
    let (near, far) = (
        Cast::with_backend_on(lab, 0)?,
        Cast::with_backend_on(lab, 1)?,
    );
    let before = await_clearance(lab, |_| true)?;
    beside_kubespan(lab, || {
        await_clearance(lab, |it| it.epoch != before.epoch)?;
        await_reuse(lab, &near)?;
        let reused = reused(lab, &far)?;
        ensure!(reused == 0, "{reused} flows reused a verdict");
        Ok(())
    })
}

fn ufw_and_firewalld_leave_reuse_on(lab: &Lab) -> Result<()> {
    let cast = Cast::with_backend_on(lab, 0)?;
    let before = await_clearance(lab, |_| true)?;
    let check = || {
        // The last clearance is of a check that began after the firewall's last commit.
        let first = await_clearance(lab, |it| it.epoch != before.epoch)?;
        let next = await_clearance(lab, |it| it.checked_at != first.checked_at)?;
        await_clearance(lab, |it| it.checked_at != next.checked_at)?;
        await_reuse(lab, &cast)
    };
    beside_ufw(lab, check)?;
    beside_firewalld(lab, check)
}
