//! The default fast path: what skips netfilter, and what never may.

mod conditions;
mod datagrams;
pub mod meter;
mod order;
mod recovery;

use std::{net::SocketAddr, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use lab::{
    FastPath, Frontend, Lab, Machine, Network, Outcome, Protocol, Proxy, Scenario, Shape,
    eventually, within,
};

use self::meter::{Meter, Rule, Talk};
use crate::support::{
    echo::{self, Echo},
    kernel::settings,
};

pub fn scenarios() -> Vec<Scenario> {
    fn promotes(shape: Shape) -> bool {
        matches!(
            shape.proxy,
            Proxy::Sluice {
                fast_path: FastPath::Established | FastPath::Policy,
                ..
            }
        )
    }
    fn promotes_in_tc(shape: Shape) -> bool {
        shape.proxy == Proxy::SLUICE
    }
    let own = vec![
        Scenario::new(established_flows_skip_netfilter).only(promotes),
        Scenario::new(only_flows_of_services_are_promoted_and_on_both_nodes).only(|shape| {
            promotes_in_tc(shape) && matches!(shape.network, Network::Routed | Network::Vxlan)
        }),
        Scenario::new(later_rule_on_the_backends_node_stops_a_promoted_flow)
            .only(Shape::is_default)
            .in_one_family()
            .long(),
        Scenario::new(later_rule_stops_a_promoted_flow)
            .only(|shape| promotes(shape) && shape.network == Network::Routed)
            .in_one_family(),
        Scenario::new(conntrack_follows_a_promoted_connection_to_its_end).only(promotes),
        Scenario::new(conntrack_follows_ten_gibibytes_and_a_pause)
            .only(Shape::is_default)
            .long(),
        Scenario::new(fast_path_follows_routes_neighbours_and_mtus).only(Shape::is_default),
        Scenario::new(change_of_a_neighbour_that_is_older_than_the_agent_is_noticed)
            .only(Shape::is_default)
            .on_manifests(),
        Scenario::new(forged_source_gains_nothing).only(|shape| {
            promotes_in_tc(shape) && shape.network != Network::Bridge { netfilter: false }
        }),
    ];
    [
        own,
        conditions::scenarios(),
        datagrams::scenarios(),
        order::scenarios(),
        recovery::scenarios(),
    ]
    .concat()
}

fn established_flows_skip_netfilter(lab: &Lab) -> Result<()> {
    let (pod, near, far) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("near", 0)?,
        lab.add_pod("far", 1)?,
    );
    for backend in [&near, &far] {
        let web = lab.publish(lab.service(backend.name()).exposed().backends(&[backend]))?;
        let meter = Meter::on(lab, lab.node(0), backend)?;
        let paths: [(&Machine, _); _] = [
            (&pod, web.cluster_ip()),
            (&lab.outside_client, web.at(Frontend::NodePort(0))),
        ];
        for (client, to) in paths {
            for protocol in Protocol::BOTH {
                let mut talk = Talk::open(lab, client, protocol, to)?;
                meter
                    .sees_little_of(&mut talk)
                    .with_context(|| format!("{client} → {to}, {protocol}"))?;
            }
        }
    }
    if lab.shape.proxy == Proxy::SLUICE_WITH_XDP && lab.shape.network != Network::Vxlan {
        ensure!(lab.node(0).counter("shortcut_xdp")? > 0, "XDP did nothing");
    }
    Ok(())
}

fn only_flows_of_services_are_promoted_and_on_both_nodes(lab: &Lab) -> Result<()> {
    let (pod, backend, stranger) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 1)?,
        lab.add_pod("stranger", 1)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let meters = |pod: &Machine| [0, 1].map(|node| Meter::on(lab, lab.node(node), pod));
    let mut direct = Talk::open(lab, &pod, Protocol::Tcp, backend.endpoint(lab.family))?;
    let mut unrelated = Talk::open(lab, &pod, Protocol::Tcp, stranger.endpoint(lab.family))?;
    let sees_all = |meter: &Meter<'_>, talk: &mut Talk| {
        let seen = talk.measure(|| meter.read())?;
        ensure!(seen >= 2.0, "netfilter saw only {seen} packets an exchange");
        Ok(())
    };
    {
        let [near, far] = meters(&backend);
        let (near, far) = (near?, far?);
        for protocol in Protocol::BOTH {
            let mut talk = Talk::open(lab, &pod, protocol, web.cluster_ip())?;
            // The other two have had as long by the time that this one is promoted.
            eventually("both nodes have promoted the flow", || {
                for other in [&mut direct, &mut unrelated] {
                    other.measure(|| Ok(0))?;
                }
                let seen = talk.measure(|| Ok(near.read()? + far.read()?))?;
                ensure!(seen < 0.2, "netfilter saw {seen} packets an exchange");
                Ok(())
            })?;
        }
        far.sees_little_of(&mut direct)?;
        sees_all(&near, &mut direct)?;
    }
    meters(&stranger)
        .into_iter()
        .try_for_each(|meter| sees_all(&meter?, &mut unrelated))
}

/// Makes a change, and waits until the agent has told the programs of it.
fn change_routing(node: &Machine, change: &str) -> Result<()> {
    let before = settings(node)?.epochs.routes;
    node.ip(change)?;
    eventually("the programs have been told", || {
        ensure!(
            settings(node)?.epochs.routes != before,
            "the epoch is the same"
        );
        Ok(())
    })
}

/// Nothing but time tells the programs of a new rule.
fn later_rule_stops_a_promoted_flow(lab: &Lab) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 1)?,
    );
    let spared = lab.add_pod("spared", 0)?;
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let (meter, to) = (
        Meter::on(lab, node, &backend)?,
        web.at(Frontend::NodePort(0)),
    );
    let open = |client: &Machine, protocol| {
        let mut talk = Talk::open(lab, client, protocol, to)?;
        meter.sees_little_of(&mut talk).map(|()| talk)
    };
    let mut stopped = [
        open(&pod, Protocol::Tcp)?,
        open(&pod, Protocol::Udp)?,
        open(&lab.outside_client, Protocol::Udp)?,
    ];
    let mut going_on = open(&spared, Protocol::Tcp)?;

    let (backend, spared) = (backend.address(lab.family), spared.address(lab.family));
    let drop = Rule::add(lab, node, &format!("FORWARD -d {backend} -j DROP"))?;
    let established = "-m conntrack --ctstate ESTABLISHED -j ACCEPT";
    let _accept = Rule::add(lab, node, &format!("FORWARD -s {spared} {established}"))?;
    for talk in stopped.iter_mut().rev() {
        // One short silence may be a slow answer.
        let (mut silences, enough) = (0, if matches!(talk, Talk::Tcp(_)) { 1 } else { 8 });
        within(Duration::from_secs(20), "the flow is stopped", || {
            going_on.ask()?.answer()?;
            let is_silent = talk.glance()? == Outcome::TimedOut;
            silences = if is_silent { silences + 1 } else { 0 };
            ensure!(silences >= enough, "it goes on");
            Ok(())
        })?;
    }
    for talk in &mut stopped[1..] {
        (0..3).try_for_each(|_| talk.glance()?.is(&Outcome::TimedOut))?;
    }
    meter.sees_little_of(&mut going_on)?;

    std::mem::drop(drop);
    meter.sees_little_of(&mut stopped[1])
}

fn later_rule_on_the_backends_node_stops_a_promoted_flow(lab: &Lab) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(1),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 1)?,
    );
    let to = lab
        .publish(lab.service("web").backends(&[&backend]))?
        .cluster_ip();
    let meter = Meter::on(lab, node, &backend)?;
    for protocol in Protocol::BOTH {
        let mut talk = Talk::open(lab, &pod, protocol, to)?;
        meter.sees_little_of(&mut talk)?;
        let rule = format!("FORWARD -d {} -j DROP", backend.address(lab.family));
        let _rule = Rule::add(lab, node, &rule)?;
        within(Duration::from_secs(20), "the flow is stopped", || {
            let enough = if protocol == Protocol::Tcp { 1 } else { 8 };
            (0..enough).try_for_each(|_| talk.glance()?.is(&Outcome::TimedOut))
        })?;
    }
    Ok(())
}

fn conntrack_follows_a_promoted_connection_to_its_end(lab: &Lab) -> Result<()> {
    conntrack_follows(lab, 1, 16 << 20, Duration::ZERO)
}

fn conntrack_follows_ten_gibibytes_and_a_pause(lab: &Lab) -> Result<()> {
    // The lab's router would take minutes over the checksums.
    conntrack_follows(lab, 0, 10 << 30, Duration::from_secs(12))
}

/// Every node of the lab drops what conntrack calls invalid.
fn conntrack_follows(lab: &Lab, backend_node: usize, bytes: usize, pause: Duration) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", backend_node)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let invalid = format!(
        "-s {} -m conntrack --ctstate INVALID",
        pod.address(lab.family)
    );
    let invalid = Meter::matching(lab, node, &[invalid])?;
    for is_reset in [false, true] {
        let mut connection = pod.connect(web.cluster_ip())?;
        let port = connection.local_address()?.port();
        let before = node.counter("shortcut_tc")?;
        eventually("the connection is promoted", || {
            (0..40)
                .try_for_each(|_| connection.upload(1 << 16)?.answered_by(&backend).map(drop))?;
            ensure!(node.counter("shortcut_tc")? > before, "it is not");
            Ok(())
        })?;
        connection.upload(bytes)?.answered_by(&backend)?;
        thread::sleep(pause);
        // That sends every flow back to the kernel path for a while.
        change_routing(
            node,
            "route add blackhole 192.0.2.77\nroute delete 192.0.2.77",
        )?;
        connection.download(bytes)?.answered_by(&backend)?;
        if is_reset {
            connection.reset()?;
        } else {
            connection.close()?;
        }
        eventually("the end has been seen", || {
            let sockets = backend.run(&format!("ss -Htn dport = :{port}"))?;
            ensure!(sockets.is_empty(), "the backend has {sockets}");
            let client = pod.address(lab.family);
            let entry = node.run(&format!("conntrack -L -p tcp -s {client} --sport {port}"))?;
            let state = if is_reset { " CLOSE " } else { " TIME_WAIT " };
            ensure!(entry.contains(state), "{entry}");
            Ok(())
        })?;
    }
    let count = invalid.read()?;
    ensure!(count == 0, "{count} packets were invalid");
    Ok(())
}

fn fast_path_follows_routes_neighbours_and_mtus(lab: &Lab) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let (meter, to) = (Meter::on(lab, node, &backend)?, web.cluster_ip());
    let (address, link) = (backend.address(lab.family), backend.link());
    let mut talk = Talk::open(lab, &pod, Protocol::Udp, to)?;
    meter.sees_little_of(&mut talk)?;

    change_routing(node, &format!("route replace blackhole {address}"))?;
    ensure!(talk.glance()?.answer().is_err(), "the old route is in use");
    node.ip(&format!("route replace {address} dev {link} mtu 1300"))?;
    eventually("the route is back", || talk.ask()?.answer())?;
    meter.sees_little_of(&mut talk)?;

    let mac = "02:00:00:00:00:99";
    change_routing(
        node,
        &format!("neighbour replace {address} lladdr {mac} dev {link}"),
    )?;
    ensure!(
        talk.glance()?.answer().is_err(),
        "the old neighbour is in use"
    );
    node.ip(&format!("neighbour delete {address} dev {link}"))?;
    eventually("the neighbour is back", || talk.glance()?.answer())?;

    let mut talk = Talk::Tcp(pod.connect(to)?);
    meter.sees_little_of(&mut talk)?;
    talk.connection()?.upload(1 << 20)?.answered_by(&backend)?;
    let route = pod.run(&format!("ip route get {}", to.ip()))?;
    ensure!(route.contains("mtu 1300"), "the client knows only {route}");
    Ok(())
}

/// The firewall knows each pod by its device, as NetworkPolicy engines do.
fn forged_source_gains_nothing(lab: &Lab) -> Result<()> {
    let (node, pod, forger) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("forger", 0)?,
    );
    let backend = lab.add_pod("backend", 1)?;
    let web = lab.service("echo").backends(&[&backend]);
    let (echo, to) = (Echo::behind(lab, &web, &backend)?, web.cluster_ip());
    let _rule = Rule::dropping_all_of(lab, &forger)?;

    let client = echo::client(lab, &pod)?;
    let source = SocketAddr::new(pod.address(lab.family), client.local_addr()?.port());
    let socket = echo::impostor(&forger, source)?;
    let before = node.counter("shortcut_tc")?;
    eventually("the flow is promoted", || {
        (0..40).try_for_each(|_| echo.trip(&client, to, 1).map(drop))?;
        ensure!(node.counter("shortcut_tc")? > before, "it is not");
        Ok(())
    })?;
    echo::be_patient(&[&client, &echo.0])?;
    for round in 0..40 {
        if round % 10 == 9 {
            // It is the first to come when netfilter is due to be asked again.
            lab.settle()?;
        }
        socket.send_to(b"forged", &to.into())?;
        echo.trip(&client, to, 1)?;
    }
    Ok(())
}

fn change_of_a_neighbour_that_is_older_than_the_agent_is_noticed(lab: &Lab) -> Result<()> {
    let (node, pod) = (lab.node(0), lab.add_pod("pod", 0)?);
    let (address, link) = (pod.address(lab.family), pod.link());
    let set = |mac| format!("neighbour replace {address} lladdr 02:00:00:00:00:{mac} dev {link}");
    node.agent.stop()?;
    node.ip(&set(98))?;
    node.agent.start()?;
    lab.settle()?;
    change_routing(node, &set(99))
}
