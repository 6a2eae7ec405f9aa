//! `sluice trace`, on flows that netfilter never sees, and on maps that grow under it.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::Command,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use lab::{Lab, Machine, Protocol, Proxy, Scenario, Shape, eventually, scratch, within};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::support::{kernel::is_owned, shell::Running};

/// The first of the source ports that meet each fate. No other socket gets one of them.
const REFUSED: u16 = 20_000;
const IGNORED: u16 = 22_000;
const GIVEN_UP: u16 = 24_000;
const UNROUTED: u16 = 26_000;

pub fn scenarios() -> [Scenario; 2] {
    [
        Scenario::new(trace_tells_the_failures_of_owned_flows_apart)
            .on_manifests()
            .only(|it| {
                it.is_each_fast_path() && (it.proxy == Proxy::SLUICE || !it.keeps_netfilter())
            })
            .everyday_on(Shape::is_default),
        Scenario::new(trace_follows_a_map_that_grows)
            .on_manifests()
            .only(Shape::is_default)
            .in_one_family()
            .spoils_cluster()
            .long(),
    ]
}

/// It prints into a file, since a full pipe would stop it.
struct Trace {
    _process: Running,
    path: PathBuf,
}

impl Trace {
    fn start(lab: &Lab) -> Result<Self> {
        let path = scratch("trace")?.join("events");
        let line = format!("sluice trace --service web -o json >{}", path.display());
        let mut process = Running::start(lab, &line)?;
        process.await_listening()?;
        Ok(Self {
            _process: process,
            path,
        })
    }

    /// Waits until a flow has had as many events as `expected`, which they must be.
    fn tells(&self, protocol: Protocol, source: SocketAddr, expected: &[&str]) -> Result<()> {
        let name = if protocol == Protocol::Tcp {
            "TCP"
        } else {
            "UDP"
        };
        let told = eventually(&format!("{name} from {source} is {expected:?}"), || {
            let text = fs::read_to_string(&self.path)?;
            let events = text.lines().filter_map(|line| line.parse::<Value>().ok());
            let events =
                events.filter(|it| it["source"] == json!(source) && it["protocol"] == name);
            let told: Vec<_> = events.map(|it| it["event"].clone()).collect();
            ensure!(told.len() >= expected.len(), "it is {told:?}");
            Ok(told)
        })?;
        ensure!(
            told == expected,
            "{name} from {source} is {told:?}, not {expected:?}"
        );
        Ok(())
    }
}

fn trace_tells_the_failures_of_owned_flows_apart(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    // The pods tell the flows apart, so the node's rules give them all one verdict.
    let ports = |first: u16| format!("{first}-{}", first + 1999);
    let (refused, ignored, given_up) = (ports(REFUSED), ports(IGNORED), ports(GIVEN_UP));
    filter(
        &backend,
        &format!(
            "tcp sport {refused} reject with tcp reset; udp sport {refused} reject; th sport {ignored} drop"
        ),
    )?;
    filter(
        &client,
        &format!("tcp dport {given_up} reject with tcp reset"),
    )?;

    let trace = Trace::start(lab)?;
    let (node, to) = (lab.node(0), web.cluster_ip());
    let open = |protocol, first: u16, wants_owned| {
        let mut ports = first..first + 2000;
        eventually("a flow takes the wanted path", || {
            // These earn a verdict, and keep it fresh.
            for _ in 0..if wants_owned { 20 } else { 0 } {
                client.ask(protocol, to)?;
            }
            let source = (client.address(lab.family), ports.next().context("no port")?).into();
            client.enter(|| send_first_packet(protocol, source, to))?;
            ensure!(is_owned(node, protocol, source)? == wants_owned);
            Ok((protocol, source))
        })
    };
    let mut flows = Vec::new();
    for protocol in Protocol::BOTH {
        flows.push((open(protocol, IGNORED, true)?, &["opened", "silent"][..]));
        flows.push((open(protocol, REFUSED, true)?, &["opened", "rejected"]));
    }
    flows.push((open(Protocol::Tcp, GIVEN_UP, true)?, &["opened", "closed"]));

    let route = format!("blackhole {}", backend.address(lab.family));
    node.ip(&format!("route replace {route}"))?;
    let unrouted = Protocol::BOTH.map(|protocol| open(protocol, UNROUTED, false));
    node.ip(&format!("route delete {route}"))?;
    for flow in unrouted {
        flows.push((flow?, &["dropped"]));
    }
    (flows.into_iter())
        .try_for_each(|((protocol, source), fate)| trace.tells(protocol, source, fate))
}

fn filter(pod: &Machine, rules: &str) -> Result<()> {
    let table =
        format!("table inet wall {{ chain a {{ type filter hook input priority 0; {rules}; }}; }}");
    pod.output(Command::new("nft").args(["-f", "-"]), &table)
        .map(drop)
}

/// The socket is closed at once, so that it repeats nothing.
fn send_first_packet(protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Result<()> {
    let is_tcp = protocol == Protocol::Tcp;
    let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
    let socket = Socket::new(Domain::for_address(from), kind.nonblocking(), None)?;
    socket.bind(&from.into())?;
    if is_tcp {
        // It is in progress.
        let _ = socket.connect(&to.into());
    } else {
        socket.send_to(b"who", &to.into())?;
    }
    Ok(())
}

fn trace_follows_a_map_that_grows(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let trace = Trace::start(lab)?;

    // Each address is an endpoint of two ports.
    let crowd = lab.service("crowd");
    for part in 0..9 {
        let mut slice = crowd.slice(lab.family);
        let first = Ipv4Addr::new(10, 200, 0, 1).to_bits() + part * 1000;
        let endpoint = |bits| json!({ "addresses": [Ipv4Addr::from_bits(bits)] });
        slice["metadata"]["name"] = format!("crowd-{part}").into();
        slice["endpoints"] = (first..first + 1000).map(endpoint).collect();
        lab.apply_object(&slice)?;
    }
    lab.apply_object(&crowd.object())?;
    within(Duration::from_mins(1), "the map has grown", || {
        lab.node(0).agent.logs(&["map endpoints has grown"])
    })?;
    lab.settle()?;

    let socket = client.udp(lab.family)?;
    socket.ask(web.cluster_ip())?.answer()?;
    lab.publish(web.backends(&[]))?;
    let source = (client.address(lab.family), socket.port()?).into();
    trace.tells(Protocol::Udp, source, &["opened", "answered", "healed"])
}
