//! Turns scenarios into tests, one for each shape of cluster and each IP family.

mod shards;

use std::{
    any::type_name_of_val,
    fmt,
    ops::Deref,
    process::ExitCode,
    sync::{Mutex, PoisonError},
};

use anyhow::{Result, anyhow};
use libtest_mimic::{Arguments, Trial};

use self::shards::Shards;
use crate::{
    Cluster, Family, FastPath, Frontend, Machine, Network, Proxy, Service, Source, confine,
    exit_code,
};

const SLUICES: [Proxy; 6] = [
    Proxy::SLUICE,
    Proxy::SLUICE_ESTABLISHED,
    Proxy::SLUICE_WITH_XDP,
    Proxy::SLUICE_OFF,
    Proxy::SLUICE_ALL,
    Proxy::SLUICE_XDP,
];
const KUBE_PROXIES: [Proxy; 2] = [Proxy::IPTABLES, Proxy::NFTABLES];

/// A kind of cluster: two nodes with an API server, or one node with manifests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub network: Network,
    pub proxy: Proxy,
    pub source: Source,
}

impl Shape {
    fn all() -> impl Iterator<Item = Self> {
        let shape = |network, source| {
            move |proxy| Self {
                network,
                proxy,
                source,
            }
        };
        let with_api = Network::ALL.into_iter().flat_map(move |network| {
            SLUICES
                .into_iter()
                .chain(KUBE_PROXIES)
                .map(shape(network, Source::ApiServer))
        });
        SLUICES
            .map(shape(Network::Routed, Source::Manifests))
            .into_iter()
            .chain(with_api)
    }

    pub fn is_sluice(self) -> bool {
        matches!(self.proxy, Proxy::Sluice { .. })
    }

    /// One shape for each value of `--fast-path`, for what does not depend on the network.
    pub fn is_each_fast_path(self) -> bool {
        self.network == Network::Routed && matches!(self.proxy, Proxy::Sluice { xdp: false, .. })
    }

    pub fn has_xdp(self) -> bool {
        matches!(self.proxy, Proxy::Sluice { xdp: true, .. })
    }

    /// One shape in all: Sluice with its defaults, on the routed network.
    pub fn is_default(self) -> bool {
        self.network == Network::Routed && self.proxy == Proxy::SLUICE
    }

    /// Whether every new flow passes through netfilter.
    pub fn keeps_netfilter(self) -> bool {
        !matches!(
            self.proxy,
            Proxy::Sluice {
                fast_path: FastPath::All,
                ..
            }
        )
    }

    /// Whether a pod can reach a backend on its own node. kube-proxy needs bridge netfilter.
    pub fn serves_neighbours(self) -> bool {
        self.is_sluice() || self.network != Network::Bridge { netfilter: false }
    }

    /// Three shapes for what hardly depends on the network: each of Sluice's paths, and a referee.
    fn is_sample(self) -> bool {
        [
            (Network::Bridge { netfilter: true }, Proxy::SLUICE),
            (Network::Routed, Proxy::SLUICE_ALL),
            (Network::Routed, Proxy::NFTABLES),
        ]
        .contains(&(self.network, self.proxy))
    }

    /// An everyday run has the default on every network, and the other levels on the routed one.
    /// kube-proxy is slow and never changes, so one shape does for each of its modes.
    fn is_long(self) -> bool {
        let others = [
            (Network::Routed, Proxy::NFTABLES),
            (Network::Bridge { netfilter: true }, Proxy::IPTABLES),
        ];
        // What sets these two levels apart shows on one node too.
        let is_repeat = self.source == Source::ApiServer
            && [Proxy::SLUICE_ESTABLISHED, Proxy::SLUICE_XDP].contains(&self.proxy);
        self.proxy != Proxy::SLUICE
            && !(self.is_sluice() && self.network == Network::Routed && !is_repeat)
            && !others.contains(&(self.network, self.proxy))
    }

    /// One implementation serves both families, so the default and XDP do for IPv6.
    fn is_long_in_ipv6(self) -> bool {
        !(self.is_default() || self.has_xdp() && self.source == Source::Manifests)
    }

    fn build(self) -> Result<Cluster> {
        let nodes = match self.source {
            Source::ApiServer => 2,
            Source::Manifests => 1,
        };
        // An API server would take minutes to start there.
        let source = if confine::is_emulated() {
            Source::Manifests
        } else {
            self.source
        };
        Cluster::new(self.network, &vec![self.proxy; nodes], source)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.source {
            Source::ApiServer => write!(f, "{}::{}", self.network, self.proxy),
            Source::Manifests => write!(f, "manifests::{}", self.proxy),
        }
    }
}

/// What a scenario plays on: a cluster, and the IP family under test.
pub struct Lab {
    cluster: Cluster,
    pub shape: Shape,
    pub family: Family,
}

impl Lab {
    pub fn service(&self, name: &str) -> Service {
        Service::new(name, self.family)
    }

    /// Creates or replaces a Service, and waits until every proxy serves it.
    pub fn publish(&self, service: Service) -> Result<Service> {
        self.apply(&service)?;
        self.settle()?;
        Ok(service)
    }

    /// Waits until every proxy has programmed every change made so far.
    pub fn settle(&self) -> Result<()> {
        self.settle_in(self.family)
    }

    /// The frontends that `client` has a route to.
    pub fn frontends_for(&self, client: &Machine) -> impl Iterator<Item = Frontend> + use<> {
        let is_outside = client.addresses() == self.outside_client.addresses();
        let nodes = self.nodes.len();
        Frontend::ALL
            .into_iter()
            .filter(move |&frontend| match frontend {
                Frontend::ClusterIp => !is_outside,
                Frontend::NodePort(node) => usize::from(node) < nodes,
                Frontend::ExternalIp | Frontend::LoadBalancer => true,
            })
    }
}

impl Deref for Lab {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// A test that runs on many shapes.
///
/// Scenarios of one shape share a cluster. The lab removes their pods and objects and restarts
/// their agents; whatever else one changes, it undoes, or it says [`Self::spoils_cluster`].
/// After a failure the cluster is always built anew.
#[derive(Clone, Copy)]
#[must_use]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Scenario {
    name: &'static str,
    play: &'static (dyn Fn(&Lab) -> Result<()> + Sync),
    applies: fn(Shape) -> bool,
    everyday: Option<fn(Shape) -> bool>,
    source: Source,
    families: &'static [Family],
    spoils_cluster: bool,
    is_long: bool,
    is_sampled: bool,
    is_widened: bool,
}

impl Scenario {
    /// A scenario named after its function, for every shape that has an API server.
    pub fn new(play: impl Fn(&Lab) -> Result<()> + Sync + 'static) -> Self {
        let path = type_name_of_val(&play);
        Self {
            name: path.rsplit("::").next().unwrap_or(path),
            play: Box::leak(Box::new(play)),
            applies: |_| true,
            everyday: None,
            source: Source::ApiServer,
            families: &Family::BOTH,
            spoils_cluster: false,
            is_long: false,
            is_sampled: false,
            is_widened: false,
        }
    }

    /// Leaves out the shapes that the scenario does not apply to.
    pub fn only(self, applies: fn(Shape) -> bool) -> Self {
        Self { applies, ..self }
    }

    /// Plays on one node, where Sluice reads manifests, instead.
    pub fn on_manifests(self) -> Self {
        Self {
            source: Source::Manifests,
            ..self
        }
    }

    /// Plays for IPv4 alone, as the family makes no difference.
    pub fn in_one_family(self) -> Self {
        Self {
            families: &[Family::V4],
            ..self
        }
    }

    /// Has the next scenario start on a new cluster.
    pub fn spoils_cluster(self) -> Self {
        Self {
            spoils_cluster: true,
            ..self
        }
    }

    /// Plays only under `cargo xtask test --long`.
    pub fn long(self) -> Self {
        Self {
            is_long: true,
            ..self
        }
    }

    /// Plays on a sample of its shapes, and on the rest under `--long`.
    pub fn sampled(self) -> Self {
        Self {
            is_sampled: true,
            ..self
        }
    }

    /// Plays on these of its shapes and for IPv4, and on the rest under `--long`.
    pub fn everyday_on(self, shapes: fn(Shape) -> bool) -> Self {
        Self {
            everyday: Some(shapes),
            ..self
        }
    }

    /// Under `--long`, also plays with each value of `--fast-path`, and in both families.
    pub fn widened(self) -> Self {
        Self {
            is_widened: true,
            ..self
        }
    }

    /// The families that it plays in, on `shape`.
    fn families_on(self, shape: Shape, is_long_run: bool) -> &'static [Family] {
        let is_long = self.is_long || shape.is_long() || self.is_sampled && !shape.is_sample();
        if self.source != shape.source {
            &[]
        } else if is_long_run && self.is_widened && shape.is_each_fast_path() {
            &Family::BOTH
        } else if (self.applies)(shape) && (is_long_run || !is_long) {
            match self.everyday.filter(|_| !is_long_run) {
                None if !is_long_run && shape.is_long_in_ipv6() => &[Family::V4],
                None => self.families,
                Some(is_everyday) if is_everyday(shape) => &[Family::V4],
                Some(_) => &[],
            }
        } else {
            &[]
        }
    }

    fn trial(self, shape: Shape, family: Family) -> Trial {
        let name = format!("{shape}::{family}::{}", self.name);
        let play = move || {
            self.play_on(shape, family)
                .map_err(|error| format!("{error:#}").into())
        };
        Trial::test(name, play)
    }

    fn play_on(self, shape: Shape, family: Family) -> Result<()> {
        /// The last cluster if it is fit for reuse, or why it could not be built.
        static SPARE: Mutex<Option<(Shape, Result<Cluster>)>> = Mutex::new(None);

        let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
        let cluster = match spare.take().filter(|(built_as, _)| *built_as == shape) {
            Some((_, cluster)) => cluster,
            None => shape.build(),
        };
        let lab = match cluster {
            Ok(cluster) => Lab {
                cluster,
                shape,
                family,
            },
            Err(error) => {
                *spare = Some((shape, Err(anyhow!("see the first failure of {shape}"))));
                return Err(error.context("building the cluster"));
            }
        };
        (self.play)(&lab)
            .and_then(|()| lab.reset())
            .map_err(|error| anyhow!("{error:#}\n{}", lab.logs()))?;
        if !self.spoils_cluster {
            *spare = Some((shape, Ok(lab.cluster)));
        }
        Ok(())
    }
}

/// The `main` of a test binary. `--include-ignored` asks for the long run.
pub fn run(scenarios: &[Scenario]) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    let trials_on = |shape| -> Vec<_> {
        scenarios
            .iter()
            .flat_map(|scenario| {
                let families = scenario.families_on(shape, arguments.include_ignored);
                (families.iter()).map(move |&family| scenario.trial(shape, family))
            })
            .filter(|trial| !arguments.is_filtered_out(trial))
            .collect()
    };
    let by_shape: Vec<_> = Shape::all().map(trials_on).collect();
    if arguments.list {
        return libtest_mimic::run(&arguments, by_shape.into_iter().flatten().collect())
            .exit_code();
    }
    let shards = Shards::for_tests(by_shape.iter().map(Vec::len).sum());
    // The slow scenarios play on the default shape alone, so two labs share it.
    let with_costs = |(shape, trials): (Shape, Vec<Trial>)| {
        let is_slow = shape.is_default() && shape.source == Source::ApiServer;
        let (v6, rest) =
            (trials.into_iter()).partition(|it| is_slow && it.name().contains("::v6::"));
        [rest, v6].map(|part: Vec<_>| (part.len() * if is_slow { 17 } else { 10 }, part))
    };
    let groups = Shape::all().zip(by_shape).flat_map(with_costs);
    let outcome = match shards.share(groups.collect()) {
        Some(trials) => confine().map(|()| libtest_mimic::run(&arguments, trials).exit_code()),
        None => shards.start_all(),
    };
    outcome.unwrap_or_else(|error| exit_code(Err(error)))
}
