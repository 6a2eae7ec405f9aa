//! What an agent would serve, kept in memory by the agent's own reconciler.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::net::if_::if_indextoname;
use proxy_common::{net::L4Addr, service::ClientKind};

use super::judge::{self, Difference, Flow, Verdict, is_local, is_within};
use crate::{
    bpf::lookup::{HAS_NODE_PORTS, as_node_port},
    cli::as_agent,
    config::Config,
    linux::route,
    model::{
        Name,
        cluster::{Change, Cluster},
        node::PodDetection,
        route::Route,
        with_port,
    },
    services::{
        memory::{self, Memory},
        plan::node_state::NodeState,
        reconcile::Reconciler,
    },
};

/// kube-proxy may follow a change this much later. That is its default period between syncs.
const LAG: Duration = Duration::from_secs(30);
/// How often the node's addresses are read, and routes older than [`LAG`] forgotten.
const REFRESH: Duration = Duration::from_secs(1);

pub struct Plan {
    cluster: Cluster,
    reconciler: Reconciler,
    node: NodeState,
    pod_detection: PodDetection,
    refreshed: Instant,
    routes: HashMap<L4Addr, Route>,
    /// What each frontend's route was within [`LAG`], and until when.
    former: HashMap<L4Addr, Vec<(Instant, Option<Route>)>>,
    /// The Service port that asks for each socket, whether or not it gets it. It is made on demand.
    claims: Option<HashMap<L4Addr, String>>,
    /// The addresses in kube-proxy's rules.
    pub kube_proxys: BTreeSet<IpAddr>,
    /// What Services ask for and would not get.
    pub problems: BTreeSet<String>,
}

pub struct Finding {
    pub service: Option<String>,
    pub verdict: Verdict,
}

impl Plan {
    pub fn new(config: &Config, cluster: Cluster) -> Result<Self> {
        let [stores, _] = memory::stores(Memory::new());
        let mut plan = Self {
            reconciler: Reconciler::adopt(stores)?,
            node: as_agent::node_state(config, &cluster)?,
            pod_detection: config.rules.pod_detection.clone(),
            refreshed: Instant::now(),
            routes: HashMap::new(),
            former: HashMap::new(),
            claims: None,
            kube_proxys: BTreeSet::new(),
            problems: BTreeSet::new(),
            cluster,
        };
        // The first sync plans every Service.
        plan.sync(BTreeSet::new())?;
        plan.former.clear();
        Ok(plan)
    }

    pub fn update(&mut self, config: &Config, changes: impl Iterator<Item = Change>) -> Result<()> {
        let mut touched = BTreeSet::new();
        for change in changes {
            if self.cluster.apply(change, &mut touched).services > 0 {
                self.claims = None;
            }
        }
        if self.refreshed.elapsed() >= REFRESH {
            self.refreshed = Instant::now();
            self.node = as_agent::node_state(config, &self.cluster)?;
            self.former.retain(|_, routes| {
                routes.retain(|(until, _)| until.elapsed() < LAG);
                !routes.is_empty()
            });
        } else if touched.is_empty() {
            return Ok(());
        }
        self.sync(touched)
    }

    fn sync(&mut self, touched: BTreeSet<Name>) -> Result<()> {
        let now = Instant::now();
        let report = (self.reconciler).sync(&self.cluster, touched, self.node.clone(), now);
        for (socket, route) in report.routes {
            let old = match route {
                Some(route) => self.routes.insert(socket, route),
                None => self.routes.remove(&socket),
            };
            self.former.entry(socket).or_default().push((now, old));
        }
        let refusals = (report.refusals.into_iter()).map(|(name, it)| (name, it.to_string()));
        let all = refusals.chain(self.reconciler.review(Vec::new(), now).arisen);
        (self.problems).extend(all.map(|(name, cause)| format!("Service {name}: {cause}")));
        report.failures.into_iter().next().map_or(Ok(()), Err)
    }

    /// A flow differs only if it fits neither the present route nor a recent one.
    pub fn judge(&mut self, flow: &Flow) -> Result<Finding> {
        let ip = flow.destination.address.ip();
        let has_node_ports = (self.node.addresses.iter())
            .any(|&(own, role)| own == ip && role.intersects(HAS_NODE_PORTS));
        let is_known = |it| self.routes.contains_key(it) || self.former.contains_key(it);
        let socket = if has_node_ports && !is_known(&flow.destination) {
            as_node_port(&flow.destination)
        } else {
            flow.destination
        };
        let present = match self.routes.get(&socket) {
            Some(route) => self.by_route(flow, route)?,
            None => self.without_route(flow),
        };
        if matches!(present.verdict, Verdict::Differs(_)) {
            for (_, route) in self.former.get(&socket).into_iter().flatten() {
                let finding = match route {
                    Some(route) => self.by_route(flow, route)?,
                    None if flow.is_translated() => continue,
                    None => Finding::UNRELATED,
                };
                if !matches!(finding.verdict, Verdict::Differs(_)) {
                    return Ok(finding);
                }
            }
        }
        Ok(present)
    }

    fn by_route(&self, flow: &Flow, route: &Route) -> Result<Finding> {
        Ok(Finding {
            service: Some(route.port.name.to_string()),
            verdict: judge::judge(flow, self.kind_of(flow.client)?, route, &self.node),
        })
    }

    /// Others translate flows too, as the CNI does for a hostPort.
    fn without_route(&mut self, flow: &Flow) -> Finding {
        if !flow.is_translated() {
            return Finding::UNRELATED;
        }
        let ip = flow.destination.address.ip();
        let claims = self.claims.get_or_insert_with(|| claims(&self.cluster));
        let node_port = claims.get(&as_node_port(&flow.destination));
        let node_port = node_port.filter(|_| is_local(&self.node, ip));
        let service = claims.get(&flow.destination).or(node_port).cloned();
        if service.is_none() && (is_local(&self.node, ip) || !self.kube_proxys.contains(&ip)) {
            return Finding::UNRELATED;
        }
        let verdict = Verdict::Differs(Difference::NotServed);
        Finding { service, verdict }
    }

    /// Conntrack does not keep a flow's device, so the route back to the client stands in for it.
    fn kind_of(&self, client: IpAddr) -> Result<ClientKind> {
        let device = || {
            let name = route::to(client)?.and_then(|route| if_indextoname(route.device).ok());
            anyhow::Ok(name.unwrap_or_default().into_bytes())
        };
        let is_pod = match &self.pod_detection {
            PodDetection::BridgeInterface(name) => device()? == name.as_bytes(),
            PodDetection::InterfaceNamePrefix(prefix) => device()?.starts_with(prefix.as_bytes()),
            _ => is_within(&self.node.pod_sources, client),
        };
        Ok(if is_pod {
            ClientKind::POD
        } else if is_local(&self.node, client) {
            ClientKind::HOST
        } else {
            ClientKind::OUTSIDE
        })
    }
}

impl Finding {
    const UNRELATED: Self = Self {
        service: None,
        verdict: Verdict::Unrelated,
    };
}

fn claims(cluster: &Cluster) -> HashMap<L4Addr, String> {
    let mut claims = HashMap::new();
    let services = (cluster.service_names()).filter_map(|it| Some((it, cluster.service(it)?)));
    for (name, service) in services {
        let others = service
            .load_balancer_ips
            .iter()
            .chain(&service.external_ips);
        for &ip in service.cluster_ips.iter().chain(others) {
            for port in &service.ports {
                let at = |number| L4Addr::new(ip.into(), number, port.protocol);
                let node_port = port.node_port.map(|number| as_node_port(&at(number)));
                for socket in node_port.into_iter().chain([at(port.number)]) {
                    claims.insert(socket, with_port(&name.to_string(), &port.name));
                }
            }
        }
    }
    claims
}
