//! Stale UDP flows, in conntrack and in the maps.

mod faults;
mod one_way;

use std::{fs, net::SocketAddr, thread};

use anyhow::{Context as _, Result, ensure};
use lab::{Frontend, Lab, Machine, Outcome, Protocol, Scenario, Shape, eventually};

use crate::support::{
    conntrack::{await_count, entries, ids, plant},
    kernel::becomes,
    operator::{HEALTH_PORT, await_idle, await_metric, metric, uninstall},
};

const UDP: &str = "-p udp";

pub fn scenarios() -> Vec<Scenario> {
    let on_each_path = [
        Scenario::new(client_that_asked_before_the_agent_started_is_answered),
        Scenario::new(port_that_dialled_before_the_agent_started_is_served),
        Scenario::new(client_that_asked_before_the_service_existed_is_answered),
        Scenario::new(valid_flows_outlive_sweeps_and_restarts),
        Scenario::new(only_stale_udp_entries_are_swept),
        Scenario::new(one_way::connected_senders_follow_every_change),
        Scenario::new(one_way::connected_senders_follow_changes_made_with_the_agent_down).long(),
        Scenario::new(crowd_of_stale_entries_goes_in_one_sweep),
        Scenario::new(flapping_endpoint_costs_the_same_beside_a_crowd_of_flows),
    ];
    let by_default = [
        Scenario::new(service_deleted_with_the_agent_down_loses_its_entries)
            .widened()
            .on_manifests(),
        Scenario::new(faults::sweep_outlasts_a_broken_dump_and_vanishing_entries)
            .on_manifests()
            .in_one_family()
            .widened(),
        Scenario::new(faults::service_deleted_just_before_a_crash_loses_its_entries)
            .on_manifests()
            .in_one_family(),
        Scenario::new(nothing_is_swept_before_the_lists_are_complete)
            .widened()
            .in_one_family()
            .long(),
    ];
    let on_each_path = on_each_path.map(|it| it.on_manifests().only(Shape::is_each_fast_path));
    [
        &on_each_path[..],
        &by_default.map(|it| it.only(Shape::is_default)),
    ]
    .concat()
}

fn series(lab: &Lab, name: &str) -> String {
    let family = lab.family.api_name();
    format!(r#"kubeproxy_conntrack_reconciler_{name}{{ip_family="{family}"}}"#)
}

fn client_that_asked_before_the_agent_started_is_answered(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let dns = lab.service("dns").backends(&[&backend]);
    uninstall(lab)?;
    lab.apply(&dns)?;
    let (socket, vip) = (client.udp(lab.family)?, dns.cluster_ip());
    socket.glance(vip)?.is(&Outcome::TimedOut)?;
    await_count(lab, vip, 1)?;

    lab.node(0).agent.start()?;
    lab.settle()?;
    socket.ask(vip)?.answered_by(&backend).map(drop)
}

/// Conntrack would take a later SYN from that port for the same attempt, and not translate it.
fn port_that_dialled_before_the_agent_started_is_served(lab: &Lab) -> Result<()> {
    const PORT: u16 = 20_000;
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let web = lab.service("web").backends(&[&backend]);
    uninstall(lab)?;
    lab.apply(&web)?;
    let (vip, nobody) = (web.cluster_ip(), lab.service("none").cluster_ip());
    let attempts = |to| anyhow::Ok(entries(lab, Protocol::Tcp, to)?.len());
    for to in [vip, nobody] {
        client.attempt_from(PORT, to)?;
        ensure!(attempts(to)? == 1);
    }

    lab.node(0).agent.start()?;
    lab.settle()?;
    becomes("the count of attempts", &0, || attempts(vip))?;
    ensure!(attempts(nobody)? == 1, "another address's attempt has gone");
    let mut connection = client.connect_from(PORT, vip)?;
    connection.ask()?.answered_by(&backend).map(drop)
}

fn client_that_asked_before_the_service_existed_is_answered(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 0)?;
    let dns = lab.service("dns").exposed().backends(&[&backend]);
    let mut early = Vec::new();
    for to in [Frontend::LoadBalancer, Frontend::NodePort(0)].map(|frontend| dns.at(frontend)) {
        let socket = lab.outside_client.udp(lab.family)?;
        ensure!(socket.ask(to)?.answer().is_err());
        await_count(lab, to, 1)?;
        early.push((to, socket));
    }

    lab.publish(dns)?;
    for (to, socket) in early {
        socket.ask(to)?.answered_by(&backend)?;
    }
    Ok(())
}

fn valid_flows_outlive_sweeps_and_restarts(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let game = lab.publish(lab.service("game").exposed().backends(&[&backend]))?;
    let (to, reached) = (game.at(Frontend::NodePort(0)), backend.endpoint(lab.family));
    let clients: [&Machine; _] = [&pod, lab.node(0), &lab.outside_client];
    let mut flows = Vec::new();
    for client in clients {
        let socket = client.udp(lab.family)?;
        flows.push((socket.ask(to)?.answered_by(&backend)?, socket));
    }
    plant(lab, 1, [to, reached], UDP)?;
    let all_ids = || anyhow::Ok([ids(lab, to)?, ids(lab, reached)?]);
    let before = all_ids()?;

    let with_another = game.clone().backends(&[&backend, &lab.outside_server]);
    lab.publish(with_another)?;
    let steps: [&dyn Fn() -> Result<()>; _] = [&|| lab.apply(&game), &|| {
        (lab.node(0).agent.kill()).and_then(|()| lab.node(0).agent.start())
    }];
    for step in steps {
        // Once this one has gone, there has been a sweep.
        let removed = lab.outside_server.endpoint(lab.family);
        plant(lab, 2, [game.cluster_ip(), removed], UDP)?;
        step()?;
        lab.settle()?;
        await_count(lab, game.cluster_ip(), 0)?;
        // Under `all`, a flow's entry may come only now.
        let now = all_ids()?.concat();
        let is_kept = before.iter().flatten().all(|id| now.contains(id));
        ensure!(is_kept, "{before:?} became {now:?}");
        for (answer, socket) in &flows {
            socket.ask(to)?.is(&Outcome::Answered(answer.clone()))?;
        }
    }
    Ok(())
}

fn only_stale_udp_entries_are_swept(lab: &Lab) -> Result<()> {
    let [pod, old, new] = ["client", "old", "new"].map(|name| lab.add_pod(name, 0));
    let (pod, old, new) = (pod?, old?, new?);
    let dns = lab.publish(lab.service("dns").exposed().backends(&[&old]))?;
    let (node_port, gone) = (dns.at(Frontend::NodePort(0)), old.endpoint(lab.family));

    let elsewhere = SocketAddr::new(lab.outside_server.address(lab.family), dns.node_port());
    pod.dial(Protocol::Udp, elsewhere)?.is(&Outcome::Refused)?;
    pod.ask(Protocol::Udp, gone)?;
    let bystanders = || anyhow::Ok([ids(lab, elsewhere)?, ids(lab, gone)?]);
    let before = bystanders()?;
    ensure!(before.iter().all(|ids| ids.len() == 1), "{before:?}");
    plant(lab, 1, [node_port, gone], "-p tcp --state ESTABLISHED")?;
    let sctp = "-p sctp --state ESTABLISHED --orig-vtag 1 --reply-vtag 2";
    plant(lab, 1, [node_port, gone], sctp)?;
    for (port, zone) in (1..).zip(["", "--zone 7", "--orig-zone 8", "--reply-zone 9"]) {
        plant(lab, port, [node_port, gone], &format!("{UDP} {zone}"))?;
    }

    lab.publish(dns.backends(&[&new]))?;
    await_count(lab, node_port, 0)?;
    ensure!(bystanders()? == before, "{:?}", bystanders()?);
    let family = lab.family.pick("ipv4", "ipv6");
    let port = node_port.port();
    for protocol in ["tcp", "sctp"] {
        let list = format!("conntrack -L -f {family} -p {protocol} --dport {port}");
        ensure!(lab.node(0).run(&list)?.lines().count() == 1, "{protocol}");
    }
    Ok(())
}

fn service_deleted_with_the_agent_down_loses_its_entries(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 0)?;
    let dns = lab.publish(lab.service("dns").exposed().backends(&[&backend]))?;
    let frontends = [dns.cluster_ip(), dns.at(Frontend::NodePort(0))];
    lab.node(0).agent.kill()?;
    for (port, to) in (1..).zip(frontends) {
        plant(lab, port, [to, backend.endpoint(lab.family)], UDP)?;
    }
    lab.delete_object(&dns.object())?;
    lab.node(0).agent.start()?;
    frontends.iter().try_for_each(|&to| await_count(lab, to, 0))
}

fn nothing_is_swept_before_the_lists_are_complete(lab: &Lab) -> Result<()> {
    let (agent, backend) = (&lab.node(0).agent, lab.add_pod("backend", 0)?);
    let dns = lab.publish(lab.service("dns"))?;
    let vip = dns.cluster_ip();
    agent.kill()?;
    // By the pinned maps the first of these is stale, and by the API only the second.
    lab.apply(&dns.backends(&[&backend]))?;
    plant(lab, 1, [vip, backend.endpoint(lab.family)], UDP)?;
    let valid = ids(lab, vip)?;
    plant(lab, 2, [vip, lab.outside_server.endpoint(lab.family)], UDP)?;

    thread::scope(|scope| {
        let started = lab.api_server()?.while_down(|| {
            let started = scope.spawn(|| agent.start());
            eventually("the agent is alive", || agent.get(HEALTH_PORT, "/livez"))?;
            Ok(started)
        })?;
        started.join().expect("starting never panics")
    })?;
    await_count(lab, vip, 1)?;
    ensure!(ids(lab, vip)? == valid, "the valid entry has gone");
    Ok(())
}

/// The agent's peak of resident memory since the last call, in KiB.
fn peak_memory(lab: &Lab) -> Result<u64> {
    let process = format!("/proc/{}", lab.node(0).agent.pid()?);
    let status = fs::read_to_string(format!("{process}/status"))?;
    fs::write(format!("{process}/clear_refs"), "5")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let peak = peak.context("no VmHWM")?.trim_end_matches("kB");
    Ok(peak.trim().parse()?)
}

fn crowd_of_stale_entries_goes_in_one_sweep(lab: &Lab) -> Result<()> {
    const CROWD: u16 = 3000;

    let backend = lab.add_pod("backend", 0)?;
    let [stale, bystander] = ["stale", "bystander"].map(|name| lab.service(name).exposed());
    let [to, other] = [&stale, &bystander].map(|service| service.at(Frontend::NodePort(0)));
    for port in [to, other] {
        lab.send_crowd(port, CROWD.into())?;
        await_count(lab, port, CROWD.into())?;
    }
    let [deleted, sweeps] = ["deleted_entries_total", "sync_duration_seconds_count"]
        .map(|name| anyhow::Ok((series(lab, name), metric(lab, &series(lab, name))?)));
    let (deleted, sweeps) = (deleted?, sweeps?);

    lab.apply(&stale.backends(&[&backend]))?;
    await_count(lab, to, 0)?;
    await_count(lab, other, CROWD.into())?;
    // The sweep may also have found what an earlier scenario left.
    eventually("the sweep is counted", || {
        let (count, timed) = (metric(lab, &deleted.0)?, metric(lab, &sweeps.0)?);
        ensure!(count >= deleted.1 + f64::from(CROWD) && timed > sweeps.1);
        Ok(())
    })?;
    await_metric(lab, "sluice_conntrack_sweep_failures_total", 0.0)?;
    lab.node(0)
        .run(&format!("conntrack -D -p udp --dport {}", other.port()))
        .map(drop)
}

fn flapping_endpoint_costs_the_same_beside_a_crowd_of_flows(lab: &Lab) -> Result<()> {
    let (steady, flapping) = (lab.add_pod("steady", 0)?, lab.add_pod("flapping", 0)?);
    let dns = lab.publish(lab.service("dns").exposed().backends(&[&steady]))?;
    await_idle(lab)?;
    let flap = || {
        let mut written = Vec::new();
        for backends in [&[&*steady, &flapping][..], &[&steady]] {
            let entries = metric(lab, "sluice_sync_entries")?;
            lab.apply_object(&dns.clone().backends(backends).slice(lab.family))?;
            written.push(eventually("the change is programmed", || {
                ensure!(
                    metric(lab, "sluice_sync_entries")?
                        .total_cmp(&entries)
                        .is_ne()
                );
                metric(lab, "sluice_sync_written_entries")
            })?);
        }
        anyhow::Ok(written)
    };
    let (alone, _) = (flap()?, peak_memory(lab)?);
    let at_rest = peak_memory(lab)?;

    let to = dns.at(Frontend::LoadBalancer);
    lab.send_crowd(to, 2000)?;
    // The backend answers in order, and an answer changes a flow's state.
    eventually("the crowd is answered", || {
        lab.node(0).ask(Protocol::Udp, steady.endpoint(lab.family))
    })?;
    let flows = || {
        let listed = lab
            .node(0)
            .sluice(&format!("flows --address {}", to.ip()))?;
        let of_row = |row: &str| row.split_whitespace().take(6).collect::<String>();
        anyhow::Ok(listed.lines().map(of_row).collect::<Vec<_>>())
    };
    let before = flows()?;
    ensure!(before.len() > 1000, "only {} flows", before.len());
    let crowded = flap()?;
    ensure!(crowded == alone, "it wrote {crowded:?}, not {alone:?}");
    let growth = peak_memory(lab)?.saturating_sub(at_rest);
    ensure!(growth < 4096, "the agent grew by {growth} KiB");
    ensure!(flows()? == before, "flows have moved");
    Ok(())
}
