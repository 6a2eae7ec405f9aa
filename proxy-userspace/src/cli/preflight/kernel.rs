//! What the agent needs of the kernel.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context as _, Result, ensure};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use proxy_common::net::{Address, Family, L4Addr, Protocol, Tuple};

use super::{Findings, Level, warnings_or};
use crate::{
    bpf::{migration::Pinned, programs},
    linux::{
        conntrack::Conntrack,
        nftables::{Chain, Datatype, Field, Hook, Rule, Set, Table},
    },
    nat::Layout,
};

pub fn capabilities() -> Result<Findings> {
    programs::check_capabilities().context(
        "run this as the agent runs, as root, or under `kubectl debug --profile=sysadmin`",
    )?;
    Ok(warnings_or("CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON", []))
}

pub fn pins() -> Result<Findings> {
    const BPFFS: &str = "/sys/fs/bpf";
    /// `kubectl debug node` has the node's files here.
    const HOSTS: &str = "/host/sys/fs/bpf";
    let is_at =
        |path: &str| statfs(path).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC);
    if is_at(BPFFS) {
        Pinned::read()?;
        return Ok(warnings_or(&format!("mounted at {BPFFS}"), []));
    }
    let warning = if is_at(HOSTS) {
        let has_pins = Path::new(HOSTS).join("sluice").exists();
        has_pins.then(|| {
            format!("Sluice is installed, but its pins are checked only if they are at {BPFFS}")
        })
    } else {
        let known = fs::read_to_string("/proc/filesystems")?;
        ensure!(
            known.contains("\tbpf\n"),
            "the kernel has no BPF filesystem"
        );
        Some(format!(
            "none is at {BPFFS}. The chart's init container mounts one; without it, run \
             `mount -t bpf bpf {BPFFS}`"
        ))
    };
    Ok(warnings_or(
        &format!("mounted on the node, at {HOSTS}"),
        warning,
    ))
}

pub fn programs() -> Result<Findings> {
    let outcomes = programs::try_all()?;
    let mut findings = Findings::new();
    for (name, outcome) in &outcomes {
        if let Err(error) = outcome {
            let is_optional =
                name == programs::EXPLAIN || name.ends_with("xdp") || name.ends_with("_l3");
            let level = if is_optional {
                Level::Warning
            } else {
                Level::Failure
            };
            // The verifier's log is long, and ends with its reason.
            let text = format!("{error:#}");
            let ending: Vec<_> = text.lines().rev().take(4).collect();
            let ending: Vec<_> = ending.into_iter().rev().collect();
            findings.push((level, format!("{name}: {}", ending.join("; "))));
        }
    }
    if findings.is_empty() {
        let loaded = format!("the verifier accepts all {}", outcomes.len());
        findings.push((Level::Ok, loaded));
    }
    Ok(findings)
}

/// Tries the table's fixed part, and a rule with the expressions that only Services bring.
pub fn nftables() -> Result<Findings> {
    const NAME: &str = "preflight";
    let mut contents = Layout::default().whole();
    let pick = Field::Number {
        modulus: 2,
        offset: 0,
        is_random: true,
    };
    let rule = Rule::of(Family::V4)
        .protocol(Protocol::TCP)
        .is(pick, &[0; 4])
        .limit_by(&[Field::Source], NAME, Duration::from_secs(1), 1)
        .dnat([192, 0, 2, 1].into(), 80);
    contents
        .sets
        .insert(NAME.to_owned(), Set::dynamic(&[Datatype::Ipv4]));
    contents
        .chains
        .insert(NAME.to_owned(), Chain::nat(Hook::Output, 0, vec![rule]));
    Table::rehearse("sluice-preflight", &contents).context(
        "Sluice needs nf_tables for the inet family, with nft_chain_nat, nft_nat, nft_masq, nft_ct, \
         nft_numgen, nft_limit, nft_reject_inet, nft_log and nfnetlink_log",
    )?;
    Ok(warnings_or("the kernel accepts Sluice's rules", []))
}

pub fn conntrack() -> Result<Findings> {
    let nobody = L4Addr::new(Address::from_v4(0), 0, Protocol::UDP);
    let asked = Conntrack::open().and_then(|mut table| table.find(&Tuple::new(nobody, nobody)));
    asked.context("stale UDP entries would stay, and no flow would take the fast path")?;
    Ok(warnings_or("it answers", None))
}
