//! `--fast-path=policy`: which new flows skip netfilter.

mod later;

use std::{
    net::{SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Frontend, Lab, Machine, Network, Outcome, Pod, Protocol, Proxy, Scenario, Shape, TARGET_PORT,
    eventually,
};

use super::fast_path::meter::{Meter, Rule};
use crate::support::{
    echo::{self, Echo},
    kernel::is_owned,
};

const FLOWS: u64 = 30;
const PATIENCE: Duration = Duration::from_secs(5);

pub fn scenarios() -> Vec<Scenario> {
    fn reuses(shape: Shape) -> bool {
        shape.proxy == Proxy::SLUICE
    }
    fn routed(shape: Shape) -> bool {
        reuses(shape) && shape.network == Network::Routed
    }
    let own = vec![
        Scenario::new(repeat_flows_skip_netfilter_on_both_nodes).only(reuses),
        Scenario::new(only_plain_flows_of_pods_reuse_a_verdict).only(routed),
        Scenario::new(changed_set_bars_new_flows_within_a_second)
            .only(routed)
            .in_one_family(),
        Scenario::new(barred_backend_stays_barred_beside_one_that_answers).only(routed),
        Scenario::new(other_pod_gains_nothing_by_a_verdict_or_a_reused_flow)
            .only(|shape| reuses(shape) && shape.network != Network::Bridge { netfilter: false }),
    ];
    let later = later::scenarios().into_iter().map(|it| it.only(routed));
    own.into_iter().chain(later).collect()
}

/// As a NetworkPolicy does, in both directions: only `client` may dial `backend`, on one port.
fn isolate<'a>(
    lab: &'a Lab,
    client: &Machine,
    backend: &Machine,
    port: u16,
) -> Result<Vec<Rule<'a>>> {
    let [client, backend] = [client, backend].map(|pod| pod.address(lab.family));
    let allow =
        |protocol| format!("-s {client} -d {backend} -p {protocol} --dport {port} -j ACCEPT");
    let rules = [
        format!("-s {client},{backend} -j DROP"),
        format!("-d {client},{backend} -j DROP"),
        allow("tcp"),
        allow("udp"),
        "-m conntrack --ctstate INVALID -j DROP".to_owned(),
        "-m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT".to_owned(),
        // A bridge shows netfilter its neighbour discovery.
        "-p icmpv6 -m conntrack --ctstate UNTRACKED -j ACCEPT".to_owned(),
    ];
    let on_each = (0..2).flat_map(|node| rules.iter().map(move |rule| (node, rule)));
    on_each
        .map(|(node, rule)| Rule::add(lab, lab.node(node), &format!("FORWARD {rule}")))
        .collect()
}

/// How many of some new flows reuse a verdict on the first node.
fn reused_of(lab: &Lab, client: &Machine, protocol: Protocol, to: SocketAddr) -> Result<u64> {
    let before = lab.node(0).counter("flows_reused")?;
    (0..FLOWS).try_for_each(|_| client.ask(protocol, to).map(drop))?;
    Ok(lab.node(0).counter("flows_reused")? - before)
}

pub fn await_reuse(lab: &Lab, client: &Machine, protocol: Protocol, to: SocketAddr) -> Result<()> {
    eventually("verdicts are reused", || {
        let reused = reused_of(lab, client, protocol, to)?;
        ensure!(reused > FLOWS / 2, "only {reused} of {FLOWS} are");
        Ok(())
    })
}

/// Opens flows until both nodes own one. A flow that fails is an error at once.
fn open_reused<T>(
    lab: &Lab,
    protocol: Protocol,
    mut open: impl FnMut() -> Result<(SocketAddr, T)>,
) -> Result<T> {
    eventually("both nodes own a flow", || {
        // Looking at the maps is slow, so the flows before this one keep the verdict fresh.
        let opened = (0..3)
            .try_for_each(|_| open().map(drop))
            .and_then(|()| open());
        let Ok((source, _)) = opened else {
            return Ok(opened.map(|(_, flow)| flow));
        };
        for node in 0..2 {
            ensure!(
                is_owned(lab.node(node), protocol, source)?,
                "node {node} does not"
            );
        }
        Ok(opened.map(|(_, flow)| flow))
    })?
}

fn reused_socket(lab: &Lab, client: &Machine, echo: &Echo, to: SocketAddr) -> Result<UdpSocket> {
    echo.0.set_read_timeout(Some(PATIENCE))?;
    open_reused(lab, Protocol::Udp, || {
        let socket = echo::client(lab, client)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok((echo.trip(&socket, to, 1)?, socket))
    })
}

fn repeat_flows_skip_netfilter_on_both_nodes(lab: &Lab) -> Result<()> {
    let client = lab.add_pod("client", 0)?;
    // Conntrack could not take over a flow between two ports of a bridge that it does not see.
    let nearest = usize::from(lab.shape.network == Network::Bridge { netfilter: false });
    for node in nearest..2 {
        let backend = lab.add_pod(["near", "far"][node], node)?;
        let web = lab.publish(lab.service(backend.name()).backends(&[&backend]))?;
        let _policy = isolate(lab, &client, &backend, TARGET_PORT)?;
        let meters = (0..=node).map(|node| Meter::on(lab, lab.node(node), &backend));
        let meters = meters.collect::<Result<Vec<_>>>()?;
        let seen = || meters.iter().map(Meter::read).sum::<Result<u64>>();
        for protocol in Protocol::BOTH {
            eventually(
                &format!("{protocol} to node {node} skips netfilter"),
                || {
                    let before = seen()?;
                    for _ in 0..FLOWS {
                        let answer = client.ask(protocol, web.cluster_ip());
                        if !answer
                            .as_ref()
                            .is_ok_and(|it| it.peer.ip() == client.address(lab.family))
                        {
                            return Ok(Err(anyhow::anyhow!("a flow got {answer:?}")));
                        }
                    }
                    let packets = seen()? - before;
                    ensure!(packets < FLOWS, "it saw {packets} packets of {FLOWS} flows");
                    Ok(Ok(()))
                },
            )??;
        }
    }
    Ok(())
}

fn only_plain_flows_of_pods_reuse_a_verdict(lab: &Lab) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let (marked, zoned) = (lab.add_pod("marked", 0)?, lab.add_pod("zoned", 0)?);
    let sticky = lab.service("sticky").with("sessionAffinity", "ClientIP");
    let local = lab
        .service("local")
        .exposed()
        .with("externalTrafficPolicy", "Local");
    let outside = lab.publish(lab.service("outside").backends(&[&lab.outside_server]))?;
    let (sticky, local) = (
        lab.publish(sticky.backends(&[&backend]))?,
        lab.publish(local.backends(&[&backend]))?,
    );
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let [marked_ip, zoned_ip] = [&marked, &zoned].map(|pod| pod.address(lab.family));
    let _rules = [
        format!("FORWARD -t mangle -s {marked_ip} -j CONNMARK --set-mark 7"),
        format!("PREROUTING -t raw -s {zoned_ip} -j CT --zone 7"),
        format!("PREROUTING -t raw -d {zoned_ip} -j CT --zone 7"),
    ]
    .iter()
    .map(|rule| Rule::add(lab, node, rule))
    .collect::<Result<Vec<_>>>()?;
    await_reuse(lab, &pod, Protocol::Tcp, web.cluster_ip())?;

    let others: [(&Machine, _); _] = [
        (node, web.cluster_ip()),
        (&lab.outside_client, local.at(Frontend::NodePort(0))),
        (&lab.outside_client, local.at(Frontend::LoadBalancer)),
        (&pod, sticky.cluster_ip()),
        // Masqueraded by Sluice, by the CNI, and as a hairpin.
        (&pod, web.at(Frontend::NodePort(0))),
        (&pod, outside.cluster_ip()),
        (&backend, web.cluster_ip()),
        (&marked, web.cluster_ip()),
        (&zoned, web.cluster_ip()),
    ];
    for (client, to) in others {
        let reused = reused_of(lab, client, Protocol::Tcp, to)?;
        ensure!(
            reused == 0,
            "{reused} flows from {client} to {to} skipped netfilter"
        );
    }
    await_reuse(lab, &pod, Protocol::Tcp, web.cluster_ip())
}

/// Nothing tells the agent of a change to an ipset, and an old flow goes on all the while.
fn changed_set_bars_new_flows_within_a_second(lab: &Lab) -> Result<()> {
    const TERM: Duration = Duration::from_secs(1);
    let (client, backend) = pods(lab)?;
    let to = lab
        .publish(lab.service("web").backends(&[&backend]))?
        .cluster_ip();
    let (old, address) = (client.udp(lab.family)?, client.address(lab.family));
    old.ask(to)?.answered_by(&backend)?;
    for node in &lab.nodes[..2] {
        let family = lab.family.pick("inet", "inet6");
        node.run(&format!("ipset create barred hash:ip family {family}"))?;
        let barred = "-m set --match-set barred src -m conntrack --ctstate NEW";
        let rule = Rule::add(lab, node, &format!("FORWARD {barred} -j REJECT"))?;
        open_reused(lab, Protocol::Udp, || {
            Ok((client.ask(Protocol::Udp, to)?.peer, ()))
        })?;

        node.run(&format!("ipset add barred {address}"))?;
        let (changed, mut late) = (Instant::now(), 0);
        while late < FLOWS {
            old.ask(to)?.answered_by(&backend)?;
            let (age, outcome) = (changed.elapsed(), client.dial(Protocol::Udp, to)?);
            if age > TERM {
                (outcome.is(&Outcome::Refused))
                    .with_context(|| format!("{age:?} later on {}", node.name()))?;
                late += 1;
            }
            thread::sleep(Duration::from_millis(5));
        }
        drop(rule);
        node.run("ipset destroy barred")?;
    }
    Ok(())
}

/// The programs pick the backend before they look for a verdict, so each keeps its share.
fn barred_backend_stays_barred_beside_one_that_answers(lab: &Lab) -> Result<()> {
    const MANY: usize = 600;
    let (pod, open, barred) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("open", 0)?,
        lab.add_pod("barred", 0)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&open, &barred]))?;
    let barred_ip = barred.address(lab.family);
    let rule = format!("FORWARD -p tcp -d {barred_ip} -j REJECT --reject-with tcp-reset");
    let _rule = Rule::add(lab, lab.node(0), &rule)?;
    eventually("verdicts are reused", || {
        let (before, mut answered) = (lab.node(0).counter("flows_reused")?, 0);
        for _ in 0..MANY {
            if let Ok(answer) = pod.dial(Protocol::Tcp, web.cluster_ip())?.answer() {
                if answer.backend != open.name() {
                    return Ok(Err(anyhow::anyhow!("{} has answered", answer.backend)));
                }
                answered += 1;
            }
        }
        let reused = lab.node(0).counter("flows_reused")? - before;
        ensure!(reused > MANY as u64 / 4, "only {reused} are");
        // Had the table picked again for the others, it would have got three quarters.
        let is_half = (MANY * 3 / 8..MANY * 5 / 8).contains(&answered);
        Ok(is_half
            .then_some(())
            .with_context(|| format!("{answered} of {MANY} were answered")))
    })?
}

fn pods(lab: &Lab) -> Result<(Pod, Pod)> {
    Ok((lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?))
}

fn other_pod_gains_nothing_by_a_verdict_or_a_reused_flow(lab: &Lab) -> Result<()> {
    let ((client, backend), forger) = (pods(lab)?, lab.add_pod("forger", 0)?);
    let web = lab.service("echo").backends(&[&backend]);
    let (echo, to) = (Echo::behind(lab, &web, &backend)?, web.cluster_ip());
    let _rule = Rule::dropping_all_of(lab, &forger)?;
    let socket = reused_socket(lab, &client, &echo, to)?;
    let ports = [socket.local_addr()?.port(), 1100, 1101, 1102];
    for source in ports.map(|port| SocketAddr::new(client.address(lab.family), port)) {
        let impostor = echo::impostor(&forger, source)?;
        impostor.send_to(b"forged", &to.into())?;
        // The echo fails if anything else has come first.
        echo.trip(&socket, to, 1)?;
        reused_socket(lab, &client, &echo, to)?;
    }
    Ok(())
}
