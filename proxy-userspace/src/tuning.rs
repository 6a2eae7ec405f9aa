//! The kernel settings that kube-proxy makes at start, and that nodes have come to rely on.
//!
//! Services work without them, so one that cannot be made is only a warning.

use std::{fs, io, path::Path, time::Duration};

use nix::{
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{SysconfVar, sysconf},
};
use proxy_common::time::{Instant, Timeouts};
use serde::Deserialize;
use tracing::{debug, warn};

use crate::config::duration;

const SYSCTLS: &str = "proc/sys/net/netfilter";
const HASH_SIZE: &str = "sys/module/nf_conntrack/parameters/hashsize";
const LARGEST_TABLE: u64 = 1 << 20;

/// The `conntrack` block of the configuration. A zero leaves the kernel's value.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Conntrack {
    max_per_core: u64,
    min: u64,
    tcp_be_liberal: bool,
    #[serde(deserialize_with = "duration")]
    tcp_established_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    tcp_close_wait_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    udp_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    udp_stream_timeout: Duration,
}

/// Sets conntrack up, and gives the timeouts with which Sluice's flows last as long as its do.
pub fn conntrack(wanted: &Conntrack) -> Timeouts {
    let mut kernel = Kernel {
        root: Path::new("/"),
        warnings: Vec::new(),
    };
    let timeouts = kernel.tune(wanted, online_cpus());
    for warning in kernel.warnings {
        warn!("{warning}");
    }
    timeouts
}

pub fn own_process(oom_score_adj: i32) {
    // Each health-check port takes a descriptor for each address. Go's runtime does the same.
    let limit = Resource::RLIMIT_NOFILE;
    if let Err(error) = getrlimit(limit).and_then(|(_, most)| setrlimit(limit, most, most)) {
        debug!("the limit on open files is not raised: {error}");
    }
    // Lowering it takes CAP_SYS_RESOURCE. Without that, the kubelet's choice stands.
    if let Err(error) = fs::write("/proc/self/oom_score_adj", oom_score_adj.to_string()) {
        debug!("oomScoreAdj is not set: {error}");
    }
}

/// The node's, however few the agent may run on. musl's `sysconf` counts only those.
fn online_cpus() -> u64 {
    let listed = fs::read_to_string("/sys/devices/system/cpu/online").ok();
    let from_libc = || {
        sysconf(SysconfVar::_NPROCESSORS_ONLN)
            .ok()??
            .try_into()
            .ok()
    };
    listed
        .and_then(|list| count_cpus(&list))
        .or_else(from_libc)
        .unwrap_or(1)
}

/// Of a list such as `0-3,8`.
fn count_cpus(ranges: &str) -> Option<u64> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let more = last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)?;
        Some(u64::from(more) + 1)
    };
    ranges.trim().split(',').map(count).sum()
}

impl Conntrack {
    fn table_size(&self, cpus: u64) -> Option<u64> {
        let scaled = self.max_per_core.saturating_mul(cpus).min(LARGEST_TABLE);
        (self.max_per_core > 0).then_some(scaled.max(self.min))
    }
}

struct Kernel<'a> {
    root: &'a Path,
    warnings: Vec<String>,
}

impl Kernel<'_> {
    fn tune(&mut self, wanted: &Conntrack, cpus: u64) -> Timeouts {
        // The hash table is the whole machine's. Only who may size the table may size that too.
        if let Some(size) = wanted.table_size(cpus)
            && self.get("max").is_some_and(|now| (1..size).contains(&now))
            && self.set("max", size)
        {
            self.raise_hash_size(size / 4);
        }
        if wanted.tcp_be_liberal {
            self.set("tcp_be_liberal", 1);
        }
        let mut timeouts = Timeouts::default();
        for (name, wanted, ours) in [
            (
                "tcp_timeout_established",
                wanted.tcp_established_timeout,
                &mut timeouts.established,
            ),
            (
                "tcp_timeout_close_wait",
                wanted.tcp_close_wait_timeout,
                &mut timeouts.half_closed,
            ),
            ("udp_timeout", wanted.udp_timeout, &mut timeouts.udp),
            (
                "udp_timeout_stream",
                wanted.udp_stream_timeout,
                &mut timeouts.udp_stream,
            ),
        ] {
            let wanted = (!wanted.is_zero()).then(|| wanted.as_secs().max(1));
            if let Some(seconds) = wanted {
                self.set(name, seconds);
            }
            if let Some(seconds) = wanted.or_else(|| self.get(name)) {
                let millis = u32::try_from(seconds.saturating_mul(1000)).unwrap_or(u32::MAX);
                *ours = millis.min(Instant::LONGEST_SPAN);
            }
        }
        timeouts
    }

    fn get(&self, name: &str) -> Option<u64> {
        read_number(&self.root.join(format!("{SYSCTLS}/nf_conntrack_{name}")))
    }

    /// Gives whether the value was written. A node without conntrack has nothing to set.
    fn set(&mut self, name: &str, value: u64) -> bool {
        if self.get(name).is_none_or(|now| now == value) {
            return false;
        }
        let path = self.root.join(format!("{SYSCTLS}/nf_conntrack_{name}"));
        let remedy = format!("sysctl -w net.netfilter.nf_conntrack_{name}={value}");
        self.write(&path, value, &remedy).is_ok()
    }

    fn raise_hash_size(&mut self, size: u64) {
        let path = self.root.join(HASH_SIZE);
        if read_number(&path).is_some_and(|now| now < size) {
            let _ = self.write(&path, size, &format!("echo {size} > /{HASH_SIZE}"));
        }
    }

    fn write(&mut self, path: &Path, value: u64, remedy: &str) -> io::Result<()> {
        fs::write(path, value.to_string()).inspect_err(|error| {
            let warning = format!(
                "conntrack cannot be set up from here: {error}; on the node, run `{remedy}`"
            );
            self.warnings.push(warning);
        })
    }
}

fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const USUAL: Conntrack = Conntrack {
        max_per_core: 32_768,
        min: 131_072,
        tcp_be_liberal: true,
        tcp_established_timeout: Duration::from_hours(24),
        tcp_close_wait_timeout: Duration::from_hours(24 * 365),
        udp_timeout: Duration::ZERO,
        udp_stream_timeout: Duration::ZERO,
    };

    /// Tunes a kernel made of files, and gives the timeouts, its table's size and its hash size.
    fn tuned(wanted: &Conntrack, max: u64) -> (Timeouts, [Option<u64>; 4]) {
        let root = tempfile::tempdir().unwrap();
        let sysctl = |name| format!("{SYSCTLS}/nf_conntrack_{name}");
        let files = [
            (sysctl("max"), max),
            (HASH_SIZE.to_owned(), 1024),
            (sysctl("tcp_timeout_established"), 432_000),
            (sysctl("udp_timeout"), 45),
        ]
        .map(|(name, value)| (root.path().join(name), value));
        for (path, value) in &files {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{value}\n")).unwrap();
        }
        let mut kernel = Kernel {
            root: root.path(),
            warnings: Vec::new(),
        };
        let timeouts = kernel.tune(wanted, 8);
        assert_eq!(kernel.warnings, [""; 0]);
        (timeouts, files.map(|(path, _)| read_number(&path)))
    }

    #[test]
    fn the_table_follows_the_cpus_between_its_bounds() {
        let sizes = [1, 8, 512].map(|cpus| USUAL.table_size(cpus));
        assert_eq!(sizes, [131_072, 262_144, 1_048_576].map(Some));
        assert_eq!(
            Conntrack {
                max_per_core: 0,
                ..USUAL
            }
            .table_size(8),
            None
        );
    }

    #[test]
    fn the_table_is_only_ever_raised_and_the_hash_size_only_with_it() {
        assert_eq!(
            tuned(&USUAL, 65_536).1,
            [262_144, 65_536, 86_400, 45].map(Some)
        );
        assert_eq!(
            tuned(&USUAL, 500_000).1,
            [500_000, 1024, 86_400, 45].map(Some)
        );
        assert_eq!(
            tuned(&Conntrack::default(), 9).1,
            [9, 1024, 432_000, 45].map(Some)
        );
    }

    #[test]
    fn flows_last_as_configured_or_else_as_the_kernel_has_it() {
        let expected = Timeouts {
            established: 86_400_000,
            half_closed: Instant::LONGEST_SPAN,
            udp: 45_000,
            ..Timeouts::default()
        };
        assert_eq!(tuned(&USUAL, 1).0, expected);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn cpus_are_counted_across_gaps(first in 0..64_u64, more in 0..64_u64, lone in 128..999_u64) {
            let list = format!("{first}-{},{lone}\n", first + more);
            prop_assert_eq!(count_cpus(&list), Some(more + 2));
        }
    }
}
