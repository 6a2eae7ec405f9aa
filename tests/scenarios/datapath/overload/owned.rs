//! What may happen to a flow that only the programs know, under `--fast-path=all`.

use std::{
    net::{SocketAddr, UdpSocket},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{Frontend, Lab, Machine, Protocol, Proxy, Scenario, Shape, UPLINK, eventually};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use proxy_common::{flow::Flow, net::Tuple, node::FastPath, young::WAYS};

use super::PATIENCE;
use crate::support::{
    echo::{self, Echo},
    kernel::{any_is_owned, is_owned, put, records, settings},
    traffic::{Held, check_all},
};

pub fn under_all(shape: Shape) -> bool {
    shape.proxy == Proxy::SLUICE_ALL
}

pub fn scenarios() -> Vec<Scenario> {
    [
        Scenario::new(owned_flows_go_on_in_conntrack)
            .everyday_on(under_all)
            .spoils_cluster(),
        Scenario::new(owned_flow_outlives_errors_fragments_and_a_lost_neighbour)
            .everyday_on(under_all),
        Scenario::new(backend_that_is_left_to_the_table_gets_its_share).everyday_on(under_all),
        Scenario::new(socket_with_more_flows_than_a_bucket_holds_loses_none)
            .everyday_on(under_all)
            .in_one_family(),
        Scenario::new(young_flows_outlive_a_smaller_table_and_another_level)
            .everyday_on(under_all)
            .in_one_family()
            .spoils_cluster(),
        Scenario::new(owned_flows_outlive_a_small_mtu).long(),
        Scenario::new(owned_flow_stays_in_order_through_its_export).everyday_on(under_all),
    ]
    .map(|it| it.on_manifests().only(under_all))
    .into()
}

/// Under `all`, waits until the programs open such flows. A new device needs a dump first.
pub fn await_ownership(lab: &Lab, client: &Machine, to: SocketAddr) -> Result<()> {
    if lab.shape.keeps_netfilter() {
        return Ok(());
    }
    eventually("the programs open flows", || {
        let socket = echo::client(lab, client)?;
        socket.send_to(b"who", to)?;
        let port = socket.local_addr()?.port();
        let is_it =
            |key: &Tuple, _: &Flow| key.source_port == port && key.destination == to.ip().into();
        ensure!(any_is_owned(lab.node(0), is_it)?, "they do not");
        Ok(())
    })
}

/// Opens flows until the programs own one. `open` also returns the source that the backend sees.
pub fn open_owned<T>(
    node: &Machine,
    protocol: Protocol,
    mut open: impl FnMut() -> Result<(SocketAddr, T)>,
) -> Result<T> {
    eventually("a flow is owned", || {
        let (source, flow) = open()?;
        ensure!(is_owned(node, protocol, source)?, "none is");
        Ok(flow)
    })
}

fn backend_that_is_left_to_the_table_gets_its_share(lab: &Lab) -> Result<()> {
    const FLOWS: usize = 600;
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    // A flow to the second may need the CNI's masquerade.
    let web = lab
        .service("web")
        .backends(&[&backend, &lab.outside_server]);
    let to = lab.publish(web)?.cluster_ip();
    await_ownership(lab, &pod, to)?;
    let counts = pod.spread(Protocol::Tcp, to, FLOWS)?;
    // Two picks in a row would leave it a quarter.
    let is_even = counts.len() == 2 && counts.values().all(|&count| count > FLOWS * 3 / 8);
    ensure!(is_even, "the flows were spread as {counts:?}");
    Ok(())
}

fn owned_flows_go_on_in_conntrack(lab: &Lab) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let far = lab.publish(
        lab.service("far")
            .exposed()
            .backends(&[&lab.outside_server]),
    )?;
    let mut held = Vec::new();
    for (client, to) in [
        (&lab.outside_client, far.at(Frontend::NodePort(0))),
        (&*pod, web.cluster_ip()),
    ] {
        for protocol in Protocol::BOTH {
            held.push(open_owned(node, protocol, || {
                Held::open(client, protocol, to).map(|flow| (flow.first.peer, flow))
            })?);
        }
    }
    let becomes = |what, held: &mut [Held], expected| {
        eventually(what, || {
            if let Err(broken) = check_all(held) {
                return Ok(Err(broken));
            }
            let owned = held
                .iter()
                .map(|it| is_owned(node, it.protocol(), it.first.peer));
            let owned = owned.collect::<Result<Vec<_>>>()?;
            ensure!(owned == expected, "these are owned: {owned:?}");
            Ok(Ok(()))
        })?
    };
    // The outside client's flows are the older, and stay with the programs.
    becomes(
        "the pod's are exported",
        &mut held,
        [true, true, false, false],
    )?;
    node.agent.stop()?;
    node.agent.start_with(&["--fast-path=established"])?;
    becomes(
        "the others are exported at another level",
        &mut held,
        [false; 4],
    )?;
    (0..200).try_for_each(|_| check_all(&mut held))
}

/// A socket whose flow is owned, and the source that the echo sees.
fn owned_socket(
    lab: &Lab,
    client: &Machine,
    echo: &Echo,
    to: SocketAddr,
) -> Result<(UdpSocket, SocketAddr)> {
    echo.0.set_read_timeout(Some(PATIENCE))?;
    open_owned(lab.node(0), Protocol::Udp, || {
        let socket = echo::client(lab, client)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let source = echo.trip(&socket, to, 1)?;
        Ok((source, (socket, source)))
    })
}

/// No agent could export the flow, so the programs must cope.
fn owned_flow_outlives_errors_fragments_and_a_lost_neighbour(lab: &Lab) -> Result<()> {
    let (node, backend) = (lab.node(0), lab.add_pod("backend", 0)?);
    let web = lab.service("web").exposed().backends(&[&backend]);
    let (echo, to) = (Echo::behind(lab, &web, &backend)?, web.cluster_ip());
    let client = lab.add_pod("client", 0)?;
    let (socket, source) = owned_socket(lab, &client, &echo, to)?;
    node.agent.kill()?;
    ensure!(
        echo.trip(&socket, to, 4000)? == source,
        "fragments have moved it"
    );

    let echo = echo.refuse_once(&backend, &socket, to)?;
    ensure!(
        echo.trip(&socket, to, 1)? == source,
        "the error has moved it"
    );

    for pod in [&client, &backend] {
        node.ip(&format!("neighbour flush dev {}", pod.link()))?;
    }
    // A new epoch has the programs look the neighbours up again, as they do every few seconds.
    let mut settings = settings(node)?;
    settings.epochs.routes += 1;
    put(node, "settings", &0_u32, &settings)?;
    ensure!(
        echo.trip(&socket, to, 1)? == source,
        "the flush has moved it"
    );
    ensure!(
        is_owned(node, Protocol::Udp, source)?,
        "it is owned no more"
    );
    Ok(())
}

/// All of one socket's young flows fall into one bucket, and an unanswered one never gives way.
fn socket_with_more_flows_than_a_bucket_holds_loses_none(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let mut ends = Vec::new();
    for port in (7000..).take(WAYS as usize + 2) {
        let web = lab.service(&format!("web-{port}")).backends(&[&backend]);
        echo::publish_with_target_port(lab, &web, port)?;
        let far = echo::bind(&backend, (backend.address(lab.family), port).into())?;
        far.set_read_timeout(Some(PATIENCE))?;
        ends.push((web.cluster_ip(), far));
    }
    let near = eventually("a bucket is full", || {
        let near = echo::client(lab, &client)?;
        let port = near.local_addr()?.port();
        for (to, _) in &ends {
            near.send_to(&port.to_be_bytes(), to)?;
        }
        let owned = records(lab.node(0))?;
        let owned = owned
            .iter()
            .filter(|(key, _)| key.source_port == port)
            .count();
        ensure!(owned == WAYS as usize, "it has {owned} flows");
        Ok(near)
    })?;
    near.set_read_timeout(Some(PATIENCE))?;
    let port = near.local_addr()?.port().to_be_bytes();
    for (to, far) in &ends {
        let mut asked = [0; 2];
        // Earlier attempts have left their datagrams too.
        let peer = loop {
            let (_, peer) = far.recv_from(&mut asked).context("no request came")?;
            if asked == port {
                break peer;
            }
        };
        far.send_to(&asked, peer)?;
        let (_, source) = near.recv_from(&mut asked).context("no answer came")?;
        ensure!(source == *to, "{source} has answered for {to}");
    }
    Ok(())
}

fn young_flows_outlive_a_smaller_table_and_another_level(lab: &Lab) -> Result<()> {
    let (node, client, backend) = (lab.node(0), &lab.outside_client, lab.add_pod("backend", 0)?);
    // Only this policy lets an outside client keep its source.
    let web = lab
        .service("web")
        .exposed()
        .with("externalTrafficPolicy", "Local");
    let web = lab.publish(web.backends(&[&backend]))?;
    let open = || {
        open_owned(node, Protocol::Tcp, || {
            let mut connection = client.connect(web.at(Frontend::NodePort(0)))?;
            Ok((connection.ask()?.answer()?.peer, connection))
        })
    };
    // No earlier scenario's records may be in use.
    node.agent.stop()?;
    node.sluice("cleanup")?;
    node.run("conntrack --flush")?;
    node.agent.start()?;
    let mut first = open()?;
    node.agent.kill()?;
    let mut changed = settings(node)?;
    let before = changed;
    changed.fast_path = FastPath::POLICY;
    put(node, "settings", &0_u32, &changed)?;
    let port = first.ask()?.answered_by(&backend)?.peer.port();
    let tracked = node.run(&format!("conntrack -L -p tcp --sport {port}"))?;
    ensure!(
        !tracked.contains("sport="),
        "netfilter has taken it for another flow: {tracked}"
    );
    put(node, "settings", &0_u32, &before)?;

    node.agent.start()?;
    drop(open()?);
    node.agent.kill()?;
    let to = web.at(Frontend::NodePort(0));
    let mut connections = (0..40)
        .map(|_| client.connect(to))
        .collect::<Result<Vec<_>>>()?;
    node.agent.start_with(&["--max-flows=16"])?;
    for connection in &mut connections {
        connection.ask()?.answered_by(&backend)?;
    }
    ensure!(
        !node.agent.log().contains("not carried over"),
        "some flows were"
    );
    Ok(())
}

fn owned_flows_outlive_a_small_mtu(lab: &Lab) -> Result<()> {
    let (node, client, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let logs = lab.service("logs").backends(&[&backend]);
    let (echo, to) = (Echo::behind(lab, &logs, &backend)?, logs.cluster_ip());
    let (socket, source) = owned_socket(lab, &client, &echo, to)?;
    let (address, link) = (backend.address(lab.family), backend.link());
    node.ip(&format!("route replace {address} dev {link} mtu lock 1280"))?;
    lab.settle()?;

    // One datagram is spent on learning the MTU, as under kube-proxy.
    echo.0.set_read_timeout(Some(Duration::from_millis(100)))?;
    let after = eventually("1,400 bytes are echoed", || echo.trip(&socket, to, 1400))?;
    ensure!(after == source, "the flow has moved to {after}");

    let (mut connection, source) = open_owned(node, Protocol::Tcp, || {
        let mut connection = client.connect(web.cluster_ip())?;
        let source = connection.ask()?.answer()?.peer;
        Ok((source, (connection, source)))
    })?;
    node.agent.kill()?;
    ensure!(connection.upload(1 << 20)?.answered_by(&backend)?.peer == source);
    Ok(())
}

/// With RPS, what goes through the veth waits for another CPU, and what is handed to the pod does not.
fn owned_flow_stays_in_order_through_its_export(lab: &Lab) -> Result<()> {
    const BURST: u8 = 40;
    let (node, client, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let logs = lab.service("logs").backends(&[&backend]);
    let (echo, to) = (Echo::behind(lab, &logs, &backend)?, logs.cluster_ip());
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let mut cpus = (0..32).filter(|&cpu| allowed.is_set(cpu).unwrap_or(false));
    let (sender, receiver) = cpus
        .next()
        .zip(cpus.next())
        .context("this test needs two CPUs")?;
    let rps = format!("/sys/class/net/{UPLINK}/queues/rx-0/rps_cpus");
    backend.enter(|| Ok(std::fs::write(rps, format!("{:x}", 1_u32 << receiver))?))?;
    owned_socket(lab, &client, &echo, to)?;

    let burst = |socket: &UdpSocket| {
        (0..BURST).try_for_each(|number| socket.send_to(&[number], to).map(drop))?;
        (0..BURST).try_for_each(|number| {
            let mut found = [0];
            echo.0.recv(&mut found)?;
            ensure!(found == [number], "{found:?} came in the place of {number}");
            Ok(())
        })
    };
    client.enter(|| {
        let mut only = CpuSet::new();
        only.set(sender)?;
        sched_setaffinity(Pid::from_raw(0), &only)?;
        let any = (lab.family.unspecified(), 0);
        (0..30)
            .try_for_each(|_| burst(&UdpSocket::bind(any)?))
            .context("from a flow's start")?;

        let socket = UdpSocket::bind(any)?;
        let source = SocketAddr::new(client.address(lab.family), socket.local_addr()?.port());
        burst(&socket)?;
        thread::scope(|scope| {
            let export = scope.spawn(|| {
                eventually("the flow is exported", || {
                    ensure!(!is_owned(node, Protocol::Udp, source)?, "it is not");
                    Ok(())
                })
            });
            while !export.is_finished() {
                burst(&socket).context("up to its export")?;
                thread::sleep(Duration::from_millis(1));
            }
            export.join().expect("waiting never panics")
        })?;
        (0..100)
            .try_for_each(|_| burst(&socket))
            .context("after its export")
    })
}
