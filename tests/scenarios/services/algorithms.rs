//! The ways of picking a backend.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use lab::{
    Connection, Frontend, Lab, Machine, Network, Pod, Protocol, Proxy, Scenario, Service, Shape,
    eventually,
};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use proxy_common::service::BackendKey;

use crate::support::{kernel::entries, operator::hasten_expiry};

const ALGORITHM: &str = "sluice/algorithm";

pub fn scenarios() -> Vec<Scenario> {
    fn in_tc_and_xdp(shape: Shape) -> bool {
        shape.network == Network::Routed && matches!(shape.proxy, Proxy::SLUICE | Proxy::SLUICE_XDP)
    }
    vec![
        Scenario::new(round_robin_spreads_to_within_one).only(in_tc_and_xdp),
        Scenario::new(least_connections_fills_a_new_backend_first).only(in_tc_and_xdp),
        Scenario::new(loads_follow_ends_healing_and_restarts).only(Shape::is_default),
        Scenario::new(maglev_picks_alike_on_every_node).only(in_tc_and_xdp),
        Scenario::new(maglev_picks_as_the_last_release_does)
            .only(Shape::is_default)
            .long()
            .spoils_cluster(),
        Scenario::new(algorithms_pick_only_among_the_eligible_and_move_no_flow)
            .only(Shape::is_default),
    ]
}

/// One on the first node, and two on the second.
fn three_backends(lab: &Lab) -> Result<[Pod; 3]> {
    Ok([
        lab.add_pod("a", 0)?,
        lab.add_pod("b", 1)?,
        lab.add_pod("c", 1)?,
    ])
}

fn balanced(lab: &Lab, algorithm: &str, backends: &[Pod]) -> Service {
    let service = lab.service("web").exposed().annotated(ALGORITHM, algorithm);
    backed_by(service, backends)
}

fn backed_by(service: Service, backends: &[Pod]) -> Service {
    service.backends(&backends.iter().map(|pod| &**pod).collect::<Vec<_>>())
}

fn round_robin_spreads_to_within_one(lab: &Lab) -> Result<()> {
    let (pod, backends) = (lab.add_pod("client", 0)?, three_backends(lab)?);
    let web = lab.publish(balanced(lab, "round-robin", &backends))?;
    let clients: [&Machine; _] = [&pod, lab.node(0), &lab.outside_client, &pod];
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let cores: Vec<_> = (0..CpuSet::count())
        .filter(|&core| allowed.is_set(core) == Ok(true))
        .collect();

    for protocol in Protocol::BOTH {
        let mut counts = BTreeMap::<_, u32>::new();
        for (turn, client) in (0..24).zip(clients.iter().cycle()) {
            // On a veth, the programs run on the sender's CPU.
            let answer = client.enter(|| {
                let mut core = CpuSet::new();
                core.set(cores[turn % cores.len()])?;
                sched_setaffinity(this_thread, &core)?;
                client.ask(protocol, web.at(Frontend::LoadBalancer))
            })?;
            *counts.entry(answer.backend).or_default() += 1;
            let most = u32::try_from(turn / backends.len() + 1)?;
            ensure!(counts.values().all(|&count| count <= most), "{counts:?}");
        }
    }
    Ok(())
}

/// Opens connections one after another, and returns each with its backend.
fn hold(client: &Machine, web: &Service, count: usize) -> Result<Vec<(String, Connection)>> {
    let open = |_| {
        let mut connection = client.connect(web.at(Frontend::LoadBalancer))?;
        Ok((connection.ask()?.answer()?.backend, connection))
    };
    (0..count).map(open).collect()
}

fn names(held: &[(String, Connection)]) -> String {
    let mut names: Vec<_> = held.iter().map(|(name, _)| name.as_str()).collect();
    names.sort_unstable();
    names.concat()
}

/// The sweeper's audit can miscount a flow that opens just as it begins, until the next.
fn keep_clear_of_the_audit(lab: &Lab) -> Result<()> {
    hasten_expiry(lab)
}

fn least_connections_fills_a_new_backend_first(lab: &Lab) -> Result<()> {
    let (client, backends) = (&lab.outside_client, three_backends(lab)?);
    keep_clear_of_the_audit(lab)?;
    let web = lab.publish(balanced(lab, "least-connections", &backends[..2]))?;
    let first = hold(client, &web, 12)?;
    ensure!(names(&first) == "aaaaaabbbbbb", "{}", names(&first));

    let web = lab.publish(backed_by(web, &backends))?;
    let second = hold(client, &web, 6)?;
    ensure!(names(&second) == "cccccc", "{}", names(&second));
    let third = hold(client, &web, 3)?;
    ensure!(names(&third) == "abc", "{}", names(&third));
    Ok(())
}

fn loads_follow_ends_healing_and_restarts(lab: &Lab) -> Result<()> {
    let (node, pod, backends) = (lab.node(0), lab.add_pod("client", 0)?, three_backends(lab)?);
    keep_clear_of_the_audit(lab)?;
    let web = lab.publish(balanced(lab, "least-connections", &backends[..1]))?;
    let loads_are = |expected: &[i32]| {
        eventually("the loads are right", || {
            let loads = entries::<BackendKey, i32>(node, "loads")?.into_iter();
            let mut loads: Vec<_> = loads.map(|(_, load)| load).filter(|&n| n != 0).collect();
            loads.sort_unstable();
            ensure!(loads == expected, "they are {loads:?}, not {expected:?}");
            Ok(())
        })
    };
    let mut held = [hold(&pod, &web, 3)?, hold(node, &web, 2)?]
        .into_iter()
        .flatten();
    let socket = pod.udp(lab.family)?;
    socket.ask(web.cluster_ip())?.answered_by(&backends[0])?;
    // Only the sweeper's recount finds the host's flows.
    loads_are(&[1, 3])?;
    hasten_expiry(lab)?;
    loads_are(&[1, 5])?;

    let close: fn(Connection) -> Result<()> = Connection::close;
    for (end, (_, connection)) in [close, Connection::reset].into_iter().zip(&mut held) {
        end(connection)?;
    }
    loads_are(&[1, 3])?;
    node.agent.kill()?;
    held.nth(1).map(|(_, connection)| connection.reset());
    node.agent.start()?;
    loads_are(&[1, 1])?;

    lab.publish(backed_by(web.clone(), &backends[1..2]))?;
    socket.ask(web.cluster_ip())?.answered_by(&backends[1])?;
    loads_are(&[1])
}

fn maglev_picks_alike_on_every_node(lab: &Lab) -> Result<()> {
    let mut backends = three_backends(lab)?;
    let web = lab.publish(balanced(lab, "maglev", &backends))?;
    let sockets = (0..40).map(|_| lab.outside_client.udp(lab.family));
    let sockets: Vec<_> = sockets.collect::<Result<_>>()?;
    let picks = |node| -> Result<Vec<_>> {
        let to = web.at(Frontend::NodePort(node));
        let pick = |socket: &lab::Datagrams| Ok(socket.ask(to)?.answer()?.backend);
        sockets.iter().map(pick).collect()
    };

    let on_first = picks(0)?;
    backends.reverse();
    lab.publish(backed_by(web.clone(), &backends))?;
    let on_second = picks(1)?;
    ensure!(on_first == on_second, "{on_first:?}, and {on_second:?}");
    ensure!(BTreeSet::from_iter(&on_first).len() == 3, "{on_first:?}");

    // Each node remembers only its own picks, so they must agree from the start.
    for name in ["one", "two", "three", "four"] {
        let sticky = lab
            .service(name)
            .exposed()
            .with("sessionAffinity", "ClientIP");
        let sticky = lab.publish(backed_by(sticky.annotated(ALGORITHM, "maglev"), &backends))?;
        let pick = |node| {
            lab.outside_client
                .ask(Protocol::Udp, sticky.at(Frontend::NodePort(node)))
        };
        ensure!(
            pick(0)?.backend == pick(1)?.backend,
            "with affinity, they differ"
        );
    }
    Ok(())
}

fn maglev_picks_as_the_last_release_does(lab: &Lab) -> Result<()> {
    let older = lab.node(1);
    older.agent.stop()?;
    older.sluice("cleanup")?;
    let release = lab::released_binary()?;
    older.agent.newcomer(Some(&release), &[])?.succeed()?;

    let pods = (0..20).map(|n| lab.add_pod(&format!("backend-{n}"), 0));
    let pods: Vec<_> = pods.collect::<Result<_>>()?;
    for count in [2, 3, 5, 20] {
        let web = lab.service(&format!("of-{count}")).exposed();
        let web = backed_by(web.annotated(ALGORITHM, "maglev"), &pods[..count]);
        // The release does not sweep the entry that `settle` waits on.
        lab.apply(&web)?;
        lab.await_syncs(lab.family)?;
        for _ in 0..40 {
            let socket = lab.outside_client.udp(lab.family)?;
            let pick = |node| socket.ask(web.at(Frontend::NodePort(node)))?.answer();
            let (ours, theirs) = (pick(0)?.backend, pick(1)?.backend);
            ensure!(ours == theirs, "{ours}, and the release {theirs}");
        }
    }
    Ok(())
}

fn algorithms_pick_only_among_the_eligible_and_move_no_flow(lab: &Lab) -> Result<()> {
    let (pod, backends) = (lab.add_pod("client", 0)?, three_backends(lab)?);
    let web = balanced(lab, "random", &backends).with("externalTrafficPolicy", "Local");
    let sticky = lab.service("sticky").with("sessionAffinity", "ClientIP");
    let (mut web, mut sticky) = (lab.publish(web)?, backed_by(sticky, &backends));
    let sockets = (0..8).map(|_| pod.udp(lab.family));
    let sockets: Vec<_> = sockets.collect::<Result<_>>()?;
    let to = web.cluster_ip();
    let answers = || -> Result<Vec<_>> { sockets.iter().map(|it| it.ask(to)?.answer()).collect() };
    let before = answers()?;

    for algorithm in ["round-robin", "least-connections", "maglev"] {
        sticky = sticky.annotated(ALGORITHM, algorithm);
        lab.apply(&sticky)?;
        web = lab.publish(web.annotated(ALGORITHM, algorithm))?;
        ensure!(answers()? == before, "{algorithm} has moved a flow");
        let node_port = web.at(Frontend::NodePort(1));
        let local = lab.outside_client.spread(Protocol::Udp, node_port, 30)?;
        ensure!(local.keys().eq(["b", "c"]), "{algorithm}, Local: {local:?}");
        let stuck = pod.spread(Protocol::Udp, sticky.cluster_ip(), 10)?;
        ensure!(stuck.len() == 1, "{algorithm}, with affinity: {stuck:?}");
    }
    Ok(())
}
