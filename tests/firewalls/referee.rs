//! Puts one rule set on two worlds, and finds the flows that fare differently.

mod repeats;
mod unanswered;

use std::{
    cell::Cell,
    fmt,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use lab::{
    Cluster, Family, KubeProxyMode, Machine, Protocol, Proxy, Service, Source, eventually,
    twins::side_by_side,
};

use self::{
    repeats::{GRACE, REPEATS, Talkers},
    unanswered::Stream,
};
use crate::{
    case::{Case, Setting},
    observe::{Kind, Probe, Story},
    path::{self, Path, Target},
    rule::Commands,
    world::World,
};

/// A difference counts only if new flows show it at each of these. The last outwaits a busy machine.
pub const PATIENCE: [Duration; 3] = [
    Duration::from_millis(150),
    Duration::from_millis(300),
    Duration::from_secs(3),
];

/// Between the proxies' own ports and the NodePorts, and so below those that the kernel gives out.
const SOURCE_PORTS: Range<u16> = 11_000..30_000;

pub struct Referee {
    /// That of the proxy under test, then kube-proxy's.
    pub worlds: [World; 2],
    setting: Setting,
    targets: Vec<Target>,
    /// The ports go round, so that no flow meets what is left of an earlier one.
    next_port: Cell<u16>,
    /// How many flows the rules kept from an answer in both worlds.
    pub flows_barred: Cell<usize>,
    /// How many unanswered flows the rules stopped in both.
    pub streams_barred: Cell<usize>,
    /// How many reused a verdict that was earned under a case's rules.
    pub reused_under_rules: Cell<u64>,
}

pub struct Difference {
    pub probe: Probe,
    stories: [Story; 2],
}

impl Referee {
    pub fn new(setting: Setting, proxy: Proxy) -> Result<Self> {
        let Setting { network, mode, .. } = setting;
        let first = Cluster::new(network, &[proxy, Proxy::None], Source::ApiServer)?;
        let second = first.twin(network, &[Proxy::KubeProxy(mode), Proxy::None])?;
        let worlds = [World::new(first, setting)?, World::new(second, setting)?];
        let referee = Self {
            targets: publish(&worlds[0])?,
            worlds,
            setting,
            next_port: Cell::new(SOURCE_PORTS.start),
            reused_under_rules: Cell::new(0),
            flows_barred: Cell::new(0),
            streams_barred: Cell::new(0),
        };
        let [first, second] = referee.worlds.each_ref().map(|world| &world.cluster);
        for family in Family::BOTH {
            first.settle_with(&[second], family)?;
            eventually("every path is answered with no firewall", || {
                referee.all_are_answered(family)
            })?;
        }
        Ok(referee)
    }

    pub fn case(&self, seed: usize, has_repeats: bool) -> Case {
        Case::new(
            seed,
            self.setting,
            &self.paths(Family::BOTH[seed % 2]),
            has_repeats,
        )
    }

    /// A short flow on every path, and a long one, repeated ones or an unanswered one on some.
    pub fn probes(&self, case: &Case) -> Vec<Probe> {
        let mut paths = self.paths(case.family());
        if case.can_tell_loopback_flows_apart() {
            paths.retain(|path| !path.to.ip().is_loopback());
        }
        let long = paths.iter().filter(|path| case.has_long_flow_on(path));
        let repeated = paths.iter().filter(|path| case.has_repeats_on(path));
        let unanswered =
            (repeated.clone()).filter(|it| it.protocol == Protocol::Udp && it.frontend.is_some());
        let all = (paths.iter().map(|path| (path, Kind::Short)))
            .chain(long.map(|path| (path, Kind::Long)))
            .chain(repeated.map(|path| (path, Kind::Repeated)))
            .chain(unanswered.map(|path| (path, Kind::Unanswered)));
        let probe = |(path, kind): (&Path, _)| Probe {
            path: path.clone(),
            kind,
        };
        all.map(probe).collect()
    }

    /// The first of `probes` that differs at each of `patience`, if any does.
    pub fn play(
        &self,
        case: &Case,
        mut probes: Vec<Probe>,
        patience: &[Duration],
    ) -> Result<Option<Difference>> {
        let Commands { add, remove } = Commands::new(&case.rules(), case.family());
        let play = || {
            let stream = unanswered::take_probe(&mut probes).map(|it| Stream::begin(self, it));
            let stream = stream.transpose()?;
            let change = || {
                let talkers = Talkers::begin(self, &probes)?;
                side_by_side(&self.worlds, |world| world.run(&add))?;
                let changed_at = Instant::now();
                if let Some(talkers) = &talkers {
                    talkers.outlast(changed_at)?;
                } else if stream.is_some() {
                    thread::sleep(GRACE);
                }
                anyhow::Ok((changed_at, talkers.is_some()))
            };
            let (changed_at, has_repeats) = match &stream {
                Some(stream) => stream.during(change)?,
                None => change()?,
            };
            let of_stream = stream.map(|it| it.compare(patience)).transpose()?.flatten();
            let reused = (has_repeats && self.reuses()).then(|| self.flows_reused());
            let reused = reused.transpose()?;
            let difference = self.confirm(probes, patience, changed_at)?.or(of_stream);
            if let Some(before) = reused {
                let more = self.flows_reused()? - before;
                self.reused_under_rules.update(|count| count + more);
            }
            side_by_side(&self.worlds, |world| world.run(&remove))?;
            anyhow::Ok(difference)
        };
        play().with_context(|| format!("playing case {}:\n{}\n", case.seed, add.join("\n")))
    }

    fn confirm(
        &self,
        mut probes: Vec<Probe>,
        patience: &[Duration],
        changed_at: Instant,
    ) -> Result<Option<Difference>> {
        let mut differences = Vec::new();
        for (attempt, &patience) in patience.iter().enumerate() {
            if attempt > 0 && self.reuses() {
                thread::sleep(GRACE.saturating_sub(changed_at.elapsed()));
            }
            differences = self.observe(probes, patience)?;
            let is_barred = |it: &&Difference| !it.stories.iter().any(Story::is_answered);
            let barred = differences.iter().filter(is_barred).count();
            self.flows_barred.update(|count| count + barred);
            differences.retain(|it| it.stories[0] != it.stories[1]);
            probes = differences.iter().map(|it| it.probe.clone()).collect();
            if probes.is_empty() {
                break;
            }
        }
        Ok(differences.into_iter().next())
    }

    fn observe(&self, probes: Vec<Probe>, patience: Duration) -> Result<Vec<Difference>> {
        let unplayed = |probe| Difference {
            probe,
            stories: Default::default(),
        };
        let mut all: Vec<_> = probes.into_iter().map(unplayed).collect();
        for round in 0..REPEATS {
            let is_due = |it: &&mut Difference| round == 0 || it.probe.kind == Kind::Repeated;
            let due: Vec<_> = all.iter_mut().filter(is_due).collect();
            if due.is_empty() {
                break;
            }
            let flows: Vec<_> = due
                .iter()
                .map(|it| (it.probe.clone(), self.new_port()))
                .collect();
            let seen = side_by_side(&self.worlds, |world| world.observe(&flows, patience))?;
            for (n, played) in due.into_iter().enumerate() {
                for (story, seen) in played.stories.iter_mut().zip(&seen) {
                    story.0.extend_from_slice(&seen[n].0);
                }
            }
        }
        Ok(all)
    }

    pub fn reuses(&self) -> bool {
        self.worlds[0].node().agent.proxy() == Proxy::SLUICE
    }

    pub fn flows_reused(&self) -> Result<u64> {
        self.worlds[0].node().counter("flows_reused")
    }

    /// Two worlds in which nothing worked would agree on everything.
    pub fn all_are_answered(&self, family: Family) -> Result<()> {
        let short = |path| Probe {
            path,
            kind: Kind::Short,
        };
        let probes = self.paths(family).into_iter().map(short).collect();
        let mut seen = self.observe(probes, PATIENCE[2])?.into_iter();
        match seen.find(|it| !it.stories.iter().all(Story::is_answered)) {
            Some(unanswered) => bail!("{unanswered}"),
            None => Ok(()),
        }
    }

    fn paths(&self, family: Family) -> Vec<Path> {
        let mut paths = path::all(&self.targets, family);
        if self.setting.mode == KubeProxyMode::Nftables {
            paths.retain(|path| !path.to.ip().is_loopback());
        }
        paths
    }

    /// The stride reaches every port, and soon both ends of the range.
    fn new_port(&self) -> u16 {
        const STRIDE: u16 = 7919;
        let Range { start, end } = SOURCE_PORTS;
        let next = start + (self.next_port.get() - start + STRIDE) % (end - start);
        self.next_port.replace(next)
    }
}

fn publish(world: &World) -> Result<Vec<Target>> {
    let services: [(_, &Machine, _); _] = [
        ("near", &world.near, "Cluster"),
        ("far", &world.far, "Cluster"),
        ("near-and-local", &world.near, "Local"),
        ("on-the-node", world.node(), "Cluster"),
        ("on-the-client-pod", &world.client, "Cluster"),
    ];
    let publish = |(name, backend, policy): (_, &Machine, &str)| {
        let service = Service::new(name, Family::V4)
            .dual_stack()
            .exposed()
            .backends(&[backend])
            .with("externalTrafficPolicy", policy);
        world.cluster.apply(&service)?;
        Ok(Target {
            service,
            backend: backend.addresses(),
        })
    };
    services.into_iter().map(publish).collect()
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (probe, [tested, reference]) = (&self.probe, &self.stories);
        write!(
            f,
            "{probe}\n  under test: {tested}\n  kube-proxy: {reference}"
        )
    }
}
