//! Whatever reads, extends or empties conntrack finds what it found under kube-proxy.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lab::{Family, Frontend, Lab, Machine, Protocol, Scenario, TARGET_PORT, eventually};
use serde_json::Value;
use socket2::SockRef;

use super::{
    case,
    changes::{Changes, spare_address},
    flows::{Cast, EXCHANGES, PACE, are_open, until_fast},
    on_every_path, on_the_overlay,
};
use crate::support::echo::{self, Echo, publish_with_target_port};

const PATIENCE: Duration = Duration::from_secs(3);

pub fn scenarios() -> Vec<Scenario> {
    vec![
        case(udp_flow_outlives_a_conntrack_flush).only(on_the_overlay),
        case(udp_stream_outlives_a_pause)
            .only(on_the_overlay)
            .in_one_family()
            .long(),
        case(ftp_helper_leads_the_data_connection_to_the_same_pod),
        case(notrack_for_one_port_leaves_the_other_served),
        case(host_network_backend_reads_the_original_destination).only(on_every_path),
        case(tcp_tracking_has_the_settings_of_kube_proxy)
            .only(on_every_path)
            .in_one_family(),
    ]
}

/// A UDP flow from outside, through the first node, to a backend on the second.
struct Stream {
    client: UdpSocket,
    to: SocketAddr,
    echo: Echo,
}

impl Stream {
    fn new(lab: &Lab, backend: &Machine) -> Result<Self> {
        let service = lab.service("echo").exposed().backends(&[backend]);
        let stream = Self {
            client: echo::client(lab, &lab.outside_client)?,
            to: service.at(Frontend::NodePort(0)),
            echo: Echo::behind(lab, &service, backend)?,
        };
        for socket in [&stream.client, &stream.echo.0] {
            socket.set_read_timeout(Some(PATIENCE))?;
        }
        Ok(stream)
    }

    /// Returns the source that the backend saw last.
    fn talk_for(&self, time: Duration) -> Result<SocketAddr> {
        let start = Instant::now();
        loop {
            let source = self.echo.trip(&self.client, self.to, 1)?;
            if start.elapsed() >= time {
                return Ok(source);
            }
            thread::sleep(PACE);
        }
    }
}

fn udp_flow_outlives_a_conntrack_flush(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 1)?;
    let stream = Stream::new(lab, &backend)?;
    let flush = || {
        let source = stream.talk_for(Duration::ZERO)?;
        lab.node(0).run("conntrack -F")?;
        // The node may take this for the start of a flow to itself, or still deliver it.
        stream.echo.0.send_to(b"late", source)?;
        stream.client.set_read_timeout(Some(PATIENCE / 30))?;
        let _ = stream.client.recv(&mut [0]);
        anyhow::Ok(stream.client.set_read_timeout(Some(PATIENCE))?)
    };
    let talk = |millis| stream.talk_for(Duration::from_millis(millis)).map(drop);
    flush()?;
    until_fast(lab, || talk(300)).context("after a flush of the young flow")?;
    flush()?;
    // The fast path asks netfilter again within this time.
    talk(1500).context("after a flush of the long flow")
}

/// Conntrack keeps a UDP flow for 30 s, and for 120 s once it has seen it go on for 2 s.
fn udp_stream_outlives_a_pause(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 1)?;
    let stream = Stream::new(lab, &backend)?;
    until_fast(lab, || stream.talk_for(Duration::from_secs(3)).map(drop))?;
    let source = stream.talk_for(Duration::ZERO)?;
    thread::sleep(Duration::from_secs(34));

    stream.echo.0.send_to(b"news", source)?;
    let (_, sender) = (stream.client.recv_from(&mut [0])).context("the backend sends first")?;
    ensure!(sender == stream.to, "it came from {sender}");
    let later = stream.talk_for(Duration::ZERO)?;
    ensure!(later == source, "{source} became {later}");
    Ok(())
}

fn ftp_helper_leads_the_data_connection_to_the_same_pod(lab: &Lab) -> Result<()> {
    const FTP: u16 = 21;

    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let ftp = lab.service("ftp").on_port(FTP).backends(&[&backend]);
    publish_with_target_port(lab, &ftp, FTP)?;
    let listener = listen(lab, &backend, FTP)?;
    let mut node = Changes::to(lab, lab.node(0));
    node.iptables(&format!(
        "-A PREROUTING -t raw -p tcp --dport {FTP} -j CT --helper ftp"
    ))?;

    let to = ftp.cluster_ip();
    for commands in [1, EXCHANGES] {
        let client = pod.enter(|| Ok(TcpStream::connect_timeout(&to, PATIENCE)?))?;
        let (server, _) = eventually("the backend is dialled", || Ok(listener.accept()?))?;
        for _ in 0..commands {
            say(&client, &server, "NOOP")?;
            say(&server, &client, "200 OK")?;
            thread::sleep(PACE);
        }
        say(&client, &server, "EPSV")?;
        let offer = format!("229 Entering Extended Passive Mode (|||{TARGET_PORT}|)");
        say(&server, &client, &offer)?;
        let data = pod.dial(Protocol::Tcp, SocketAddr::new(to.ip(), TARGET_PORT))?;
        (data.answered_by(&backend)).with_context(|| format!("after {commands} commands"))?;
    }
    Ok(())
}

fn say(mut speaker: &TcpStream, hearer: &TcpStream, line: &str) -> Result<()> {
    speaker.write_all(format!("{line}\r\n").as_bytes())?;
    hearer.set_read_timeout(Some(PATIENCE))?;
    let mut heard = String::new();
    BufReader::new(hearer).read_line(&mut heard)?;
    ensure!(heard.trim_end() == line, "{line:?} became {heard:?}");
    Ok(())
}

fn listen(lab: &Lab, machine: &Machine, port: u16) -> Result<TcpListener> {
    let listener = machine.enter(|| Ok(TcpListener::bind((machine.address(lab.family), port))?))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// NodeLocal DNSCache holds the DNS Service's address, and takes over only the port of DNS.
fn notrack_for_one_port_leaves_the_other_served(lab: &Lab) -> Result<()> {
    let Cast { pod, backend, web } = &Cast::with_backend_on(lab, 1)?;
    let (host, address) = (lab.node(0), web.cluster_ip().ip());
    let _cache = host.serve(host.name(), web.cluster_ips())?;
    let mut node = Changes::to(lab, host);
    // A bridge with no ports does for a dummy device.
    node.run(
        "ip link add nodelocaldns up type bridge",
        "ip link delete nodelocaldns",
    )?;
    node.add("address", &format!("{address} dev nodelocaldns"))?;
    for protocol in ["tcp", "udp"] {
        for rule in [
            format!("PREROUTING -d {address} -p {protocol} --dport"),
            format!("OUTPUT -d {address} -p {protocol} --dport"),
            format!("OUTPUT -s {address} -p {protocol} --sport"),
        ] {
            node.iptables(&format!("-A {rule} {TARGET_PORT} -t raw -j NOTRACK"))?;
        }
    }
    let cached = web.clone().on_port(TARGET_PORT);
    let (mut object, mut slice) = (web.object(), web.slice(lab.family));
    let mut more = cached.object()["spec"]["ports"].take();
    for port in more.as_array_mut().context("no ports")? {
        port["nodePort"].take();
    }
    append(&mut object["spec"]["ports"], &more)?;
    append(&mut slice["ports"], &cached.slice(lab.family)["ports"])?;
    lab.apply_object(&slice)?;
    lab.apply_object(&object)?;
    lab.settle()?;

    let ways = |to| [(&**pod, to), (&**host, to)];
    are_open(&ways(cached.cluster_ip()), host)?;
    are_open(&ways(web.cluster_ip()), backend)
}

fn append(list: &mut Value, more: &Value) -> Result<()> {
    let (list, more) = list
        .as_array_mut()
        .zip(more.as_array())
        .context("no list")?;
    list.extend_from_slice(more);
    Ok(())
}

fn host_network_backend_reads_the_original_destination(lab: &Lab) -> Result<()> {
    let (host, pod) = (lab.node(0), lab.add_pod("client", 0)?);
    let listener = listen(lab, host, 0)?;
    let web = lab.service("web").exposed().backends(&[host]);
    publish_with_target_port(lab, &web, listener.local_addr()?.port())?;
    let to = web.at(Frontend::LoadBalancer);
    for client in [&lab.outside_client, &*pod, &**host] {
        let _connection = client.connect(to)?;
        let (accepted, _) = eventually("the backend is dialled", || Ok(listener.accept()?))?;
        let original = match lab.family {
            Family::V4 => SockRef::from(&accepted).original_dst_v4()?.as_socket(),
            Family::V6 => SockRef::from(&accepted).original_dst_v6()?.as_socket(),
        };
        ensure!(original == Some(to), "of {client}, it read {original:?}");
    }
    Ok(())
}

/// Each of them changes how every connection of the node is tracked.
fn tcp_tracking_has_the_settings_of_kube_proxy(lab: &Lab) -> Result<()> {
    let cast = Cast::with_backend_on(lab, 1)?;
    until_fast(lab, || are_open(&cast.ways(lab), &cast.backend))?;

    let reference = Machine::new("reference", spare_address(1))?;
    reference.sysctl(&[
        (
            "net/netfilter/nf_conntrack_tcp_timeout_established",
            "86400",
        ),
        ("net/netfilter/nf_conntrack_tcp_timeout_close_wait", "3600"),
    ])?;
    let listing = "sysctl --pattern nf_conntrack_tcp_ net.netfilter";
    let (found, expected) = (lab.node(0).run(listing)?, reference.run(listing)?);
    ensure!(expected.contains("be_liberal"), "no settings in {expected}");
    let changed: Vec<_> = (found.lines())
        .filter(|line| !expected.lines().any(|other| other == *line))
        .collect();
    ensure!(changed.is_empty(), "the node has {changed:?}");
    Ok(())
}
