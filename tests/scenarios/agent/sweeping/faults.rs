//! A sweep whose calls to the kernel go wrong. strace makes them do so.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context as _, Result, ensure};
use lab::{Daemon, Frontend, Lab, eventually, scratch, tool};

use crate::support::{
    conntrack::{await_count, plant},
    kernel::becomes,
    operator::{await_metric, metric},
};

const FAILURES: &str = "sluice_conntrack_sweep_failures_total";
/// Enough for a dump of many datagrams.
const CROWD: u16 = 2000;

pub fn sweep_outlasts_a_broken_dump_and_vanishing_entries(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 0)?;
    let sweep_with = |name: &str, fault: &str, meanwhile: &dyn Fn(&Tracer, u16) -> Result<()>| {
        let service = lab.service(name).exposed();
        let to = service.at(Frontend::NodePort(0));
        lab.send_crowd(to, CROWD.into())?;
        await_count(lab, to, CROWD.into())?;
        let tracer = Tracer::attach(lab, fault)?;
        lab.apply(&service.backends(&[&backend]))?;
        meanwhile(&tracer, to.port())?;
        await_count(lab, to, 0)
    };
    let failures = metric(lab, FAILURES)?;

    let fault = "recvfrom:error=EINTR:when=2+2";
    sweep_with("interrupted", fault, &|tracer, _| {
        tracer.await_line("EINTR")
    })?;

    // Each batch of deletions is held up, so that some find their entries gone.
    let fault = "sendto:delay_enter=700ms";
    sweep_with("vanishing", fault, &|tracer, port| {
        tracer.await_line("CT_DELETE")?;
        let family = lab.family.pick("ipv4", "ipv6");
        (lab.node(0)).run(&format!("conntrack -D -f {family} -p udp --dport {port}"))?;
        tracer.await_line("ENOENT")
    })?;
    ensure!(metric(lab, FAILURES)? <= failures, "a sweep has failed");

    let fault = "recvfrom:error=ENOBUFS:when=3";
    sweep_with("overrun", fault, &|tracer, _| tracer.await_line("ENOBUFS"))?;
    await_metric(lab, FAILURES, failures + 1.0)?;
    // Other scenarios expect an agent that has never failed.
    lab.node(0).agent.stop().map(drop)
}

/// The maps no longer tell the next agent that there was such a Service.
pub fn service_deleted_just_before_a_crash_loses_its_entries(lab: &Lab) -> Result<()> {
    let (agent, backend) = (&lab.node(0).agent, lab.add_pod("backend", 0)?);
    let dns = lab.publish(lab.service("dns").exposed().backends(&[&backend]))?;
    let frontends = [dns.cluster_ip(), dns.at(Frontend::NodePort(0))];
    for (port, to) in (1..).zip(frontends) {
        plant(lab, port, [to, backend.endpoint(lab.family)], "-p udp")?;
    }
    let tracer = Tracer::attach(lab, "sendto:error=EPERM")?;
    lab.delete_object(&dns.object())?;
    tracer.await_line("EPERM")?;
    agent.kill()?;
    drop(tracer);
    for to in frontends {
        await_count(lab, to, 1)?;
    }

    agent.start()?;
    frontends
        .iter()
        .try_for_each(|&to| await_count(lab, to, 0))?;
    becomes("the agent's notes", &String::new(), || {
        lab.node(0).run("ls /sys/fs/bpf/sluice/unswept")
    })
}

/// Meddles with the sweeper's thread, until it is dropped.
struct Tracer {
    log: PathBuf,
    _strace: Daemon,
}

impl Tracer {
    fn attach(lab: &Lab, fault: &str) -> Result<Self> {
        let threads = fs::read_dir(format!("/proc/{}/task", lab.node(0).agent.pid()?))?;
        let sweeper = threads.flatten().find(|thread| {
            fs::read_to_string(thread.path().join("comm")).is_ok_and(|name| name == "conntrack\n")
        });
        let mut strace = Command::new(tool("strace")?);
        strace
            .args([
                "--trace=sendto,recvfrom",
                &format!("--inject={fault}"),
                "-p",
            ])
            .arg(sweeper.context("the agent has no sweeper")?.file_name());
        let log = scratch("strace")?.join("log");
        let tracer = Self {
            // It reads netlink messages only from within the socket's namespace.
            _strace: lab.node(0).enter(|| Daemon::spawn(&mut strace, &log))?,
            log,
        };
        tracer.await_line("attached").map(|()| tracer)
    }

    fn await_line(&self, word: &str) -> Result<()> {
        eventually(&format!("strace shows {word}"), || {
            let log = fs::read_to_string(&self.log)?;
            let starts: Vec<_> = log.lines().take(9).filter_map(|it| it.get(..99)).collect();
            ensure!(log.contains(word), "it shows {starts:#?}");
            Ok(())
        })
    }
}
