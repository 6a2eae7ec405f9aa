//! Under `--fast-path=policy`, renews the programs' clearance to reuse netfilter's verdicts, for as
//! long as no rule can tell two flows of one client, frontend and backend apart.

mod judge;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use anyhow::Result;
use proxy_common::node::{FastPath, Settings};
use tokio::time::sleep;
use tracing::{info, warn};

use self::judge::judge;
use crate::{
    bpf::{self, maps::Maps, records::Records},
    linux::{
        cpu::cpu_time,
        firewall::forwarding::{Legacy, Reader, Table, routing},
        nftables,
    },
};

const TICK: Duration = Duration::from_millis(200);
/// Glances and readings each rest for this many times the CPU time that they took.
const REST: u32 = 25;
/// Legacy tables are copied whole at each glance, so larger ones would leave no time to rest.
const MOST_LEGACY_BYTES: u32 = 8 << 20;
const RETRY: Duration = Duration::from_secs(1);
/// After this long without a finding that still holds, the operator is told why.
const PATIENCE: Duration = Duration::from_secs(10);

const KIND: &str = "rules";
const OBSTACLE: &str = "obstacle";

/// The highest client port that some rule singles out, or what is in the way.
type Finding = Result<u16, String>;

/// Names a rule that would keep verdicts from being reused. kube-proxy's own do not count.
pub fn obstacle() -> Result<Option<String>> {
    let is_left_out = |table: &str| is_own(table) || table == "kube-proxy";
    let mut tables = Reader::open()?.tables(&Legacy::read(u32::MAX)?, is_left_out)?;
    for table in &mut tables {
        table.chains.remove("KUBE-SERVICES");
    }
    Ok(judge_all(&tables, &routing::Rules::read()?).err())
}

/// What the agent has last found in the way.
pub fn recorded_obstacle() -> Option<String> {
    Records::of(KIND).get(OBSTACLE)
}

/// Keeps the programs' clearance.
pub async fn watch(maps: &Maps, level: FastPath) -> Result<()> {
    if level != FastPath::POLICY {
        maps.change_settings(|Settings { clearance, .. }| {
            (clearance.checked_at, clearance.highest_named_port) = Default::default();
        })?;
        Records::of(KIND).remove(OBSTACLE)?;
        return std::future::pending().await;
    }
    let (mut watcher, mut told) = (Watcher::open()?, None);
    loop {
        let (began, cpu) = (bpf::now()?, cpu_time());
        let (has_changed, legacy) = watcher.glance();
        let pause = TICK.max(cpu_time().saturating_sub(cpu) * REST);
        maps.change_settings(|settings| {
            let clearance = &mut settings.clearance;
            clearance.epoch = clearance.epoch.wrapping_add(has_changed.into());
            (clearance.checked_at, clearance.highest_named_port) = match watcher.finding {
                Some(Ok(port)) => (began, port),
                _ => Default::default(),
            };
        })?;
        if let Some(news) = watcher.news().filter(|news| told.as_ref() != Some(news)) {
            tell(told.insert(news));
        }
        // A reading counts only once the next glance has shown that nothing changed meanwhile.
        if !watcher.read_if_due(legacy) {
            sleep(pause).await;
        }
    }
}

fn tell(outcome: &Result<(), String>) {
    let recorded = match outcome {
        Ok(()) => {
            info!("no rule keeps pods' new flows from the fast path");
            Records::of(KIND).remove(OBSTACLE)
        }
        Err(obstacle) => {
            info!("new flows take the kernel path: {obstacle}");
            Records::of(KIND).put(OBSTACLE, obstacle)
        }
    };
    if let Err(error) = recorded {
        warn!("{error:#}");
    }
}

/// Differs after any change of the rules by another program.
#[derive(PartialEq, Eq)]
struct Version {
    generation: u32,
    legacy: u64,
    routing: routing::Rules,
}

struct Watcher {
    nftables: nftables::Table,
    reader: Reader,
    version: Option<Version>,
    /// What holds for that version.
    finding: Option<Finding>,
    /// Whether that is only because the rules could not be read.
    has_failed: bool,
    found_at: Instant,
    next_reading: Instant,
}

impl Watcher {
    fn open() -> Result<Self> {
        Ok(Self {
            nftables: nftables::Table::open("sluice")?,
            reader: Reader::open()?,
            version: None,
            finding: None,
            has_failed: false,
            found_at: Instant::now(),
            next_reading: Instant::now(),
        })
    }

    /// Returns whether the rules may have changed.
    fn glance(&mut self) -> (bool, Option<Legacy>) {
        let mut look = || {
            let generation = self.nftables.others_generation()?;
            let legacy = Legacy::read(MOST_LEGACY_BYTES)?;
            let version = Version {
                generation,
                legacy: legacy.digest(),
                routing: routing::Rules::read()?,
            };
            anyhow::Ok((version, legacy))
        };
        // A legacy table cannot be copied at the moment when it is replaced.
        let (version, legacy) = match look().or_else(|_| look()) {
            Ok(seen) => seen,
            Err(error) => {
                self.finding = Some(Err(format!("{error:#}")));
                return (self.version.take().is_some(), None);
            }
        };
        let has_changed = self.version.as_ref() != Some(&version);
        if has_changed {
            (self.version, self.finding, self.has_failed) = (Some(version), None, false);
        } else if self.finding.is_some() {
            self.found_at = Instant::now();
        }
        (has_changed, Some(legacy))
    }

    fn news(&self) -> Option<Result<(), String>> {
        match &self.finding {
            Some(finding) => Some(finding.clone().map(drop)),
            None => (self.found_at.elapsed() > PATIENCE)
                .then(|| Err("the rules change faster than Sluice can read them".to_owned())),
        }
    }

    /// Returns whether it has read the rules.
    fn read_if_due(&mut self, legacy: Option<Legacy>) -> bool {
        let is_due =
            (self.finding.is_none() || self.has_failed) && Instant::now() >= self.next_reading;
        let (true, Some(legacy), Some(version)) = (is_due, legacy, &self.version) else {
            return false;
        };
        let cpu = cpu_time();
        let tables = self.reader.tables(&legacy, is_own);
        self.has_failed = tables.is_err();
        let tables = tables.map_err(|error| format!("{error:#}"));
        self.finding = Some(tables.and_then(|tables| judge_all(&tables, &version.routing)));
        let least = if self.has_failed { RETRY } else { TICK / 2 };
        self.next_reading = Instant::now() + least.max(cpu_time().saturating_sub(cpu) * REST);
        true
    }
}

/// The CLI's tables have such names too.
fn is_own(table: &str) -> bool {
    table == "sluice" || table.starts_with("sluice-")
}

fn judge_all(tables: &[Table], routing: &routing::Rules) -> Finding {
    let routing = routing.table();
    let mut all = tables.iter().chain([&routing]);
    all.try_fold(0, |highest, table| Ok(judge(table)?.max(highest)))
}
