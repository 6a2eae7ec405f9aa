//! Which UDP flows are promoted, and for how long conntrack keeps them.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lab::{
    Datagrams, Frontend, Lab, Machine, Network, Protocol, Proxy, Scenario, Shape, eventually,
    within,
};

use super::meter::{Meter, Rule, Talk};

const BURST: u64 = 100;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(established_promotes_a_one_way_flow_only_if_it_was_once_answered)
            .only(|shape| shape.proxy == Proxy::SLUICE_ESTABLISHED)
            .on_manifests()
            .in_one_family(),
        Scenario::new(unanswered_flow_is_promoted_and_a_changed_set_stops_it_within_a_second)
            .only(|shape| {
                [Proxy::SLUICE, Proxy::SLUICE_WITH_XDP].contains(&shape.proxy)
                    && shape.network == Network::Routed
            })
            .everyday_on(Shape::is_default),
        Scenario::new(rule_on_a_rate_sees_every_unanswered_datagram)
            .only(Shape::is_default)
            .on_manifests()
            .in_one_family(),
        Scenario::new(silent_stream_has_conntracks_whole_timeout)
            .only(Shape::is_default)
            .in_one_family()
            .long(),
    ]
}

fn seen_of_a_burst(meter: &Meter<'_>, socket: &Datagrams, to: SocketAddr) -> Result<u64> {
    let before = meter.read()?;
    (0..BURST).try_for_each(|_| socket.send(to))?;
    Ok(meter.read()? - before)
}

fn await_promotion(meter: &Meter<'_>, socket: &Datagrams, to: SocketAddr) -> Result<()> {
    // Until then, a new flow is checked ten times a second.
    const YOUTH: Duration = Duration::from_secs(4);
    let start = Instant::now();
    within(5 * YOUTH, "the flow is promoted", || {
        let seen = seen_of_a_burst(meter, socket, to)?;
        ensure!(start.elapsed() > YOUTH && seen == 0, "netfilter saw {seen}");
        Ok(())
    })
}

fn established_promotes_a_one_way_flow_only_if_it_was_once_answered(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let meter = Meter::on(lab, lab.node(0), &backend)?;
    let (answered, unanswered) = (pod.udp(lab.family)?, pod.udp(lab.family)?);
    let be_deaf = || Rule::add(lab, &backend, "INPUT -p udp -j DROP");
    let deaf = be_deaf()?;
    unanswered.send(web.cluster_ip())?;
    drop(deaf);
    answered.ask(web.cluster_ip())?.answer()?;
    let _deaf = be_deaf()?;
    let seen_of_a_burst = |socket| seen_of_a_burst(&meter, socket, web.cluster_ip());
    let mut least_seen = BURST;
    let mut promotions = 0;
    eventually("the flow that was answered is promoted", || {
        least_seen = least_seen.min(seen_of_a_burst(&unanswered)?);
        promotions += u32::from(seen_of_a_burst(&answered)? < BURST / 10);
        ensure!(promotions >= 10, "netfilter sees it");
        Ok(())
    })?;
    ensure!(least_seen == BURST, "the other has skipped netfilter too");
    Ok(())
}

/// Nothing tells the agent of a change to an ipset.
fn unanswered_flow_is_promoted_and_a_changed_set_stops_it_within_a_second(lab: &Lab) -> Result<()> {
    const TERM: Duration = Duration::from_secs(1);
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let logs = lab.publish(lab.service("logs").exposed().backends(&[&backend]))?;
    let _deaf = Rule::add(lab, &backend, "INPUT -p udp -j DROP")?;
    let arrived = Meter::at_input(lab, &backend, "-p udp")?;
    let ways: [(&Machine, _, _); _] = [
        (
            &lab.outside_client,
            logs.at(Frontend::NodePort(0)),
            lab.node(0),
        ),
        (&pod, logs.cluster_ip(), lab.node(1)),
    ];
    for (client, to, node) in ways {
        let family = lab.family.pick("inet", "inet6");
        node.run(&format!("ipset create barred hash:ip family {family}"))?;
        let barred = "-m set --match-set barred src -m conntrack --ctstate NEW";
        let rule = Rule::add(lab, node, &format!("FORWARD {barred} -j DROP"))?;
        let (meter, socket) = (Meter::on(lab, node, &backend)?, client.udp(lab.family)?);
        let before = arrived.read()?;
        await_promotion(&meter, &socket, to)?;
        let sent = arrived.read()? - before;
        ensure!(
            sent > 0 && sent.is_multiple_of(BURST),
            "{sent} have arrived"
        );

        // The worst moment for the change is just after a check.
        eventually("netfilter checks the flow", || {
            ensure!(seen_of_a_burst(&meter, &socket, to)? > 0);
            Ok(())
        })?;
        node.run(&format!("ipset add barred {}", client.address(lab.family)))?;
        thread::sleep(TERM);
        let late = seen_of_a_burst(&arrived, &socket, to)?;
        ensure!(late == 0, "{late} datagrams got past {}", node.name());
        drop(rule);
        node.run("ipset destroy barred")?;
    }
    Ok(())
}

fn rule_on_a_rate_sees_every_unanswered_datagram(lab: &Lab) -> Result<()> {
    let (node, backend) = (lab.node(0), lab.add_pod("backend", 0)?);
    let logs = lab.publish(lab.service("logs").exposed().backends(&[&backend]))?;
    let _deaf = Rule::add(lab, &backend, "INPUT -p udp -j DROP")?;
    let (meter, to) = (
        Meter::on(lab, node, &backend)?,
        logs.at(Frontend::NodePort(0)),
    );
    let socket = lab.outside_client.udp(lab.family)?;
    await_promotion(&meter, &socket, to)?;

    let _limit = Rule::add(lab, node, "FORWARD -p udp -m limit --limit 9/s -j ACCEPT")?;
    node.agent.logs(&["depends on a rate"])?;
    // Long enough for it to ask for promotion again.
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(2500) {
        let seen = seen_of_a_burst(&meter, &socket, to)?;
        ensure!(seen == BURST, "netfilter saw only {seen}");
    }
    Ok(())
}

fn silent_stream_has_conntracks_whole_timeout(lab: &Lab) -> Result<()> {
    const STREAM_TIMEOUT: u64 = 120;
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let listing = format!("conntrack -L -p udp -s {}", pod.address(lab.family));
    let time_left = || {
        let entry = lab.node(0).run(&listing)?;
        let seconds = entry.split_whitespace().nth(2).context("no entry")?;
        anyhow::Ok(seconds.parse::<u64>()?)
    };
    let mut talk = Talk::open(lab, &pod, Protocol::Udp, web.cluster_ip())?;
    let last_datagram = eventually("conntrack has missed three seconds of the flow", || {
        talk.measure(|| Ok(0))?;
        let (now, left) = (Instant::now(), time_left()?);
        ensure!(
            (STREAM_TIMEOUT / 2..STREAM_TIMEOUT - 3).contains(&left),
            "{left} s are left"
        );
        Ok(now)
    })?;
    within(Duration::from_secs(40), "it has them back", || {
        let lifetime = time_left()? + last_datagram.elapsed().as_secs();
        ensure!(lifetime >= STREAM_TIMEOUT - 1, "it lives for {lifetime} s");
        Ok(())
    })
}
