//! `sluice shadow`: checks the flows that kube-proxy translates against what Sluice would do.
//!
//! It only reads. The plan is made in memory, and the flows come from conntrack's events.

mod judge;
mod plan;
mod report;

use std::{
    collections::HashMap,
    fs,
    io::Write,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    time::sleep,
};

pub use self::plan::Plan;
use self::{
    judge::{Flow, Verdict},
    report::Report,
};
use super::{
    as_agent::{self, AgentFlags, Objects},
    inspect::output::Output,
    preflight,
};
use crate::{
    config::{self, Config},
    k8s::source::{Changes, api, manifests},
    linux::conntrack::{self, Events},
    model::cluster::Change,
    takeover::rules,
};

const PAUSE: Duration = Duration::from_millis(20);
/// kube-proxy may hear of a change first, so a flow that differs is judged again after this long.
const SECOND_LOOK: Duration = Duration::from_secs(2);
/// Past so many, a flow that differs counts at once.
const MOST_SUSPECTS: usize = 1 << 16;
/// Under a flood, the events never end.
const MOST_READS: usize = 64;
const CHANGES_IN_FLIGHT: usize = 1024;
const CONNTRACK_EVENTS: &str = "/proc/sys/net/netfilter/nf_conntrack_events";

#[derive(Args)]
pub struct Command {
    #[command(flatten)]
    flags: AgentFlags,
    /// How long to watch, such as 90s or 10m. SIGINT or SIGTERM ends it sooner, with the report
    #[arg(long, default_value = "1m", value_parser = duration)]
    duration: Duration,
    #[command(flatten)]
    output: Output,
}

/// A bare number counts seconds, as in `top --interval`.
fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().map(Duration::from_secs);
    seconds.or_else(|_| config::parse_duration(text))
}

impl Command {
    /// Returns whether no flow differs.
    pub fn run(&self, out: &mut dyn Write) -> Result<bool> {
        let report = as_agent::block_on(self.watch())?;
        report.print(self.output, out)?;
        ensure!(
            report.flows > 0,
            "no new flow of a Service has passed this node: watch for longer, or make some"
        );
        Ok(report.differing == 0)
    }

    async fn watch(&self) -> Result<Report> {
        let mut config = self.flags.config()?;
        let found = rules::find().context("reading the node's rules, which takes CAP_NET_ADMIN")?;
        ensure!(
            !found.is_empty(),
            "kube-proxy has no rules on this node, so there is nothing to compare with"
        );
        ensure!(
            !fs::read_to_string(CONNTRACK_EVENTS).is_ok_and(|it| it.trim() == "0"),
            "no flow can be seen while net.netfilter.nf_conntrack_events is 0"
        );
        let objects = Objects::open(&mut config).await?;
        let mut plan = Plan::new(&config, objects.list_for_agent(&config).await?)?;
        plan.kube_proxys = preflight::kube_proxys_addresses()?;
        let mut shadow = Shadow {
            report: Report::new(&config)?,
            events: Events::subscribe()?,
            suspects: HashMap::new(),
            plan,
        };
        let (changes, arrivals) = mpsc::channel(CHANGES_IN_FLIGHT);
        tokio::select! {
            ended = follow(&objects, &config.rules.node_name, changes) => ended?,
            ended = shadow.run(&config, arrivals, self.duration) => ended?,
        }
        shadow.report.warnings = shadow.plan.problems;
        Ok(shadow.report)
    }
}

async fn follow(objects: &Objects, node: &str, changes: Changes) -> Result<()> {
    match objects {
        // The other Nodes decide only how a packet gets to its backend, which is not compared.
        Objects::Api(servers) => api::watch(servers, node, watch::channel(false).1, &changes).await,
        Objects::Manifests(folder) => {
            manifests::watch(folder.clone(), node.to_owned(), changes).await
        }
    }
}

struct Shadow {
    plan: Plan,
    events: Events,
    /// The flows that wait for their second look: since when, and how many of each kind.
    suspects: HashMap<Flow, (Instant, u64)>,
    report: Report,
}

impl Shadow {
    async fn run(
        &mut self,
        config: &Config,
        mut arrivals: mpsc::Receiver<Change>,
        duration: Duration,
    ) -> Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        eprintln!("Listening for {duration:?}; Ctrl-C ends it sooner.");
        let (start, mut is_listening, mut burst) = (Instant::now(), true, Vec::new());
        while is_listening || !self.suspects.is_empty() {
            let is_stopped = tokio::select! {
                1.. = arrivals.recv_many(&mut burst, CHANGES_IN_FLIGHT) => false,
                () = sleep(PAUSE) => false,
                _ = terminate.recv() => true,
                _ = interrupt.recv() => true,
            };
            self.plan.update(config, burst.drain(..))?;
            if is_listening {
                self.look()?;
                self.report.seconds = start.elapsed().as_secs();
                is_listening = !is_stopped && start.elapsed() < duration;
            }
            self.look_again()?;
        }
        Ok(())
    }

    fn look(&mut self) -> Result<()> {
        let mut flows = HashMap::<_, u64>::new();
        for _ in 0..MOST_READS {
            let events = self.events.take()?;
            if events.is_empty() {
                break;
            }
            let is_new = |it: &&conntrack::Event| {
                it.change == conntrack::Change::Created && !it.was_requested
            };
            for event in events.iter().filter(is_new) {
                *flows.entry(Flow::of(&event.entry)).or_default() += 1;
            }
        }
        for (flow, count) in flows {
            let finding = self.plan.judge(&flow)?;
            if matches!(finding.verdict, Verdict::Differs(_)) && self.suspects.len() < MOST_SUSPECTS
            {
                self.suspects.entry(flow).or_insert((Instant::now(), 0)).1 += count;
            } else {
                self.report.add(&flow, finding, count);
            }
        }
        Ok(())
    }

    fn look_again(&mut self) -> Result<()> {
        let due = (self.suspects).extract_if(|_, (since, _)| since.elapsed() >= SECOND_LOOK);
        for (flow, (_, count)) in due {
            self.report.add(&flow, self.plan.judge(&flow)?, count);
        }
        Ok(())
    }
}
