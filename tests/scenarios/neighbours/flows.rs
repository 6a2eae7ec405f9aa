//! Flows through the first node, from their first packet until the fast path could have them.

use std::{net::SocketAddr, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use lab::{
    Answer, Family, FastPath, Lab, Machine, Outcome, Pod, Protocol, Proxy, Service, eventually,
};

use crate::support::survey::all_of;

/// Several times the packets, and the time, that a flow needs to earn the fast path.
pub const EXCHANGES: usize = 200;
pub const PACE: Duration = Duration::from_millis(1);

pub const HEALTH_CHECK_PORT: u16 = 32_766;

/// A client and what it dials.
pub type Way<'a> = (&'a Machine, SocketAddr);

/// A client pod on the first node, and an exposed Service with one backend.
pub struct Cast {
    pub pod: Pod,
    pub backend: Pod,
    pub web: Service,
}

impl Cast {
    pub fn with_backend_on(lab: &Lab, node: usize) -> Result<Self> {
        let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", node)?);
        let web = lab.service(&format!("web-{node}"));
        let web = lab.publish(web.exposed().backends(&[&backend]))?;
        Ok(Self { pod, backend, web })
    }

    /// The ways of the pod, the host and the outside client.
    pub fn ways<'a>(&'a self, lab: &'a Lab) -> Vec<Way<'a>> {
        let clients: [&Machine; _] = [&self.pod, lab.node(0), &lab.outside_client];
        ways(lab, &clients, &self.web)
    }
}

/// Publishes a Service whose external traffic stays on the node, with a port for health checks.
pub fn publish_local(lab: &Lab, backend: &Machine) -> Result<Service> {
    let service = lab.service("local").exposed().backends(&[backend]);
    let service = service.with("externalTrafficPolicy", "Local");
    lab.publish(service.with("healthCheckNodePort", HEALTH_CHECK_PORT))
}

/// The ways from `clients` to `service` that the first node translates.
pub fn ways<'a>(lab: &Lab, clients: &[&'a Machine], service: &Service) -> Vec<Way<'a>> {
    let of_client = |&client| {
        lab.frontends_for(client)
            .map(move |frontend| (client, service.at(frontend)))
    };
    let other_node = lab.node(1).address(lab.family);
    (clients.iter().flat_map(of_client))
        .filter(|(_, to)| to.ip() != other_node)
        .collect()
}

/// Runs `check` on all `ways` side by side, over TCP and UDP.
pub fn on_each(
    ways: &[Way],
    check: impl Fn(&Machine, Protocol, SocketAddr) -> Result<()> + Sync,
) -> Result<()> {
    let flows: Vec<_> = (ways.iter())
        .flat_map(|&way| Protocol::BOTH.map(|protocol| (way, protocol)))
        .collect();
    all_of(&flows, |&((client, to), protocol)| {
        check(client, protocol, to).with_context(|| format!("{client} → {protocol} {to}"))
    })
}

/// Holds a long flow. Returns the answer of `backend`, which must be the same throughout.
pub fn converse(
    client: &Machine,
    protocol: Protocol,
    to: SocketAddr,
    backend: &Machine,
) -> Result<Answer> {
    let mut ask: Box<dyn FnMut() -> Result<Outcome>> = match protocol {
        Protocol::Tcp => {
            let mut connection = client.connect(to)?;
            Box::new(move || connection.ask())
        }
        Protocol::Udp => {
            let socket = client.udp(Family::of(to.ip()))?;
            Box::new(move || socket.ask(to))
        }
    };
    let first = ask()?.answered_by(backend)?;
    let same = Outcome::Answered(first.clone());
    for exchange in 1..EXCHANGES {
        thread::sleep(PACE);
        (ask()?.is(&same)).with_context(|| format!("in exchange {exchange}"))?;
    }
    Ok(first)
}

/// Fails unless `backend` answers a long flow on each of `ways`.
pub fn are_open(ways: &[Way], backend: &Machine) -> Result<()> {
    on_each(ways, |client, protocol, to| {
        converse(client, protocol, to, backend).map(drop)
    })
}

/// Fails unless a new flow on each of `ways` meets silence.
pub fn are_dropped(ways: &[Way]) -> Result<()> {
    on_each(ways, |client, protocol, to| {
        client.glance(protocol, to)?.is(&Outcome::TimedOut)
    })
}

/// Fails unless a new flow on each of `ways` is refused.
pub fn are_refused(ways: &[Way]) -> Result<()> {
    on_each(ways, |client, protocol, to| {
        client.dial(protocol, to)?.is(&Outcome::Refused)
    })
}

/// Repeats `work` until the first node's fast path has had a share in it, if the node has one.
pub fn until_fast(lab: &Lab, mut work: impl FnMut() -> Result<()>) -> Result<()> {
    let Proxy::Sluice {
        fast_path: FastPath::Established | FastPath::Policy,
        ..
    } = lab.shape.proxy
    else {
        return work();
    };
    let node = lab.node(0);
    let carried = || anyhow::Ok(node.counter("shortcut_tc")? + node.counter("shortcut_xdp")?);
    let before = carried()?;
    eventually("the fast path carries a flow", || {
        let outcome = work();
        ensure!(outcome.is_err() || carried()? > before, "it has none");
        Ok(outcome)
    })?
}
