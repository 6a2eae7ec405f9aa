//! Flows of every kind that an upgrade has to carry over, in both families.

use std::{collections::VecDeque, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use lab::{
    Family, Frontend, Lab, Machine, Pod, Protocol, Service,
    address::{Addresses, NODES},
};
use serde_json::json;

use crate::support::{
    pair::{self, Pair},
    traffic::{Held, await_direct_return, meanwhile},
};

/// More than any window that conntrack could have learnt from a handshake.
const BULK: u64 = 1 << 20;

type Way<'a> = (&'a Machine, SocketAddr);

/// Dual-stack Services, and their pods.
pub struct Cast<'a> {
    lab: &'a Lab,
    client: Pod,
    /// Two on the first node, and two on the second.
    backends: [Pod; 4],
    /// With those of the first node, those of the second, the outside server, and the client.
    plain: [Service; 4],
    /// These lead to the ends of [`Pair`]s, on each of [`Self::quiet_backends`].
    quiet: [Service; 3],
    sticky: Service,
    direct: Service,
}

impl<'a> Cast<'a> {
    pub fn new(lab: &'a Lab) -> Result<Self> {
        let pod = |name, node| lab.add_pod(name, node);
        let client = pod("client", 0)?;
        let backends = [pod("a", 0)?, pod("b", 0)?, pod("c", 1)?, pod("d", 1)?];
        let [a, b, c, d] = &backends;
        let service = |name, backends: &[&Machine]| {
            lab.service(name).dual_stack().exposed().backends(backends)
        };
        let cast = Self {
            plain: [
                service("near", &[a, b]),
                service("far", &[c, d]),
                // The CNI masquerades a pod's flows to it.
                service("beyond", &[&lab.outside_server]),
                service("hairpin", &[&client]),
            ],
            quiet: [
                service("quiet-near", &[a]),
                service("quiet-far", &[c]),
                service("quiet-beyond", &[&lab.outside_server]),
            ],
            sticky: service("sticky", &[a, b, c, d]).with("sessionAffinity", "ClientIP"),
            direct: service("direct", &[c, d]).annotated("sluice/forwarding", "dsr"),
            lab,
            client,
            backends,
        };
        (cast.plain.iter().chain([&cast.sticky, &cast.direct])).try_for_each(|it| lab.apply(it))?;
        cast.quiet.iter().try_for_each(|it| pair::apply(lab, it))?;
        // The release makes routing rules for these.
        let on_link: Addresses = NODES.host(240);
        for family in Family::BOTH {
            let service = Service::new(&format!("on-link-{family}"), family);
            lab.apply(&service.balanced_by(json!({ "ip": on_link.get(family) })))?;
        }
        Ok(cast)
    }

    fn quiet_backends(&self) -> [&Machine; 3] {
        let [near, _, far, _] = &self.backends;
        [near, far, &self.lab.outside_server]
    }

    /// The pod's, the host's, and masqueraded ones from the pod and from outside.
    fn ways_to(&self, service: &Service) -> impl Iterator<Item = Way<'_>> {
        let ways: [(&Machine, _); _] = [
            (&self.client, Frontend::ClusterIp),
            (self.lab.node(0), Frontend::ClusterIp),
            (&self.client, Frontend::NodePort(0)),
            (&self.lab.outside_client, Frontend::NodePort(0)),
        ];
        let in_family = |family| ways.map(|(client, to)| (client, service.at_in(to, family)));
        Family::BOTH.map(in_family).into_iter().flatten()
    }

    pub fn open(&self) -> Result<Flows<'_>> {
        let outside = &self.lab.outside_client;
        self.lab.await_syncs(self.lab.family)?;
        let to_direct = Family::BOTH.map(|it| self.direct.at_in(Frontend::LoadBalancer, it));
        for to in to_direct {
            await_direct_return(outside, to)?;
        }
        let ways: Vec<_> = self.plain.iter().flat_map(|it| self.ways_to(it)).collect();
        let mut flows = Flows {
            busy: hold(&ways)?,
            direct: hold(&to_direct.map(|to| (outside, to)))?,
            opens_more: true,
            idle: Vec::new(),
            sticky: Vec::new(),
            ways,
        };
        for (service, backend) in self.quiet.iter().zip(self.quiet_backends()) {
            for (client, to) in self.ways_to(service) {
                let [tcp, udp] = Protocol::BOTH.map(|it| Pair::open(client, it, to, backend));
                let tcp = tcp?;
                tcp.pour(BULK)?;
                flows.idle.extend([tcp, udp?]);
            }
        }
        // Conntrack loses some of the host's flows, and their backends are the first to speak again.
        for family in Family::BOTH {
            let frontend = self.quiet[1].at_in(Frontend::ClusterIp, family).ip();
            let node = self.lab.node(0);
            node.run(&format!("conntrack --delete --orig-dst {frontend}"))?;
        }
        flows.idle.iter().try_for_each(Pair::exchange)?;
        for (client, to) in self.ways_to(&self.sticky) {
            let backend = client.ask(Protocol::Tcp, to)?.backend;
            flows.sticky.push(((client, to), backend));
        }
        flows.held().try_for_each(|flow| flow.check_bulk(BULK))?;
        Ok(flows)
    }
}

fn hold(ways: &[Way]) -> Result<Vec<Held>> {
    let both = |&(client, to): &Way| Protocol::BOTH.map(|it| Held::open(client, it, to));
    ways.iter().flat_map(both).collect()
}

pub struct Flows<'a> {
    /// Whether new flows are tried too.
    pub opens_more: bool,
    ways: Vec<Way<'a>>,
    busy: Vec<Held>,
    direct: Vec<Held>,
    idle: Vec<Pair>,
    sticky: Vec<(Way<'a>, String)>,
}

impl Flows<'_> {
    fn held(&mut self) -> impl Iterator<Item = &mut Held> {
        self.busy.iter_mut().chain(&mut self.direct)
    }

    /// Does `work` while all but the idle flows are in use, and new connections come and go.
    pub fn in_use_during(&mut self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let (mut ways, mut recent) = (self.ways.clone().into_iter().cycle(), VecDeque::new());
        let opens_more = self.opens_more;
        let churn = || {
            if !opens_more {
                return Ok(());
            }
            let (client, to) = ways.next().context("no client")?;
            recent.push_back(Held::open(client, Protocol::Tcp, to)?);
            (recent.iter_mut().try_for_each(Held::check)).context("a new connection")?;
            let oldest = (recent.len() > 5).then(|| recent.pop_front()).flatten();
            oldest.map_or(Ok(()), Held::close)
        };
        // A packet is dropped if it comes in the instant in which its flow is handed over.
        let talk = || self.held().try_for_each(Held::check_despite_one_loss);
        meanwhile(talk, || meanwhile(churn, work))
    }

    /// Every flow goes on as it began, every client has its affinity, and new flows open.
    pub fn check(&mut self) -> Result<()> {
        self.check_those_of_conntrack()?;
        (self.direct.iter_mut()).try_for_each(|flow| flow.check_bulk(BULK))?;
        if !self.opens_more {
            return Ok(());
        }
        for ((client, to), backend) in &self.sticky {
            let now = client.ask(Protocol::Tcp, *to)?.backend;
            ensure!(
                now == *backend,
                "{client} to {to} stuck to {backend}, and has moved to {now}"
            );
        }
        hold(&self.ways).map(drop)
    }

    /// The flows that need no program once conntrack has them.
    pub fn check_those_of_conntrack(&mut self) -> Result<()> {
        self.idle.iter().try_for_each(Pair::exchange)?;
        (self.busy.iter_mut()).try_for_each(|flow| flow.check_bulk(BULK))
    }
}
