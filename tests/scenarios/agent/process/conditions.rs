//! The agent finds what the fast path must not skip, and tells the programs.

use anyhow::{Context, Result, ensure};
use aya::programs::TcAttachType::{Egress, Ingress};
use lab::{Lab, Machine, Scenario, Shape, address::OUTSIDE_SERVERS, eventually};
use proxy_common::{
    fast::FastEntry,
    net::Tuple,
    node::{Attachment, Device, DeviceRole, FastPathBlockers},
};

use crate::support::{
    kernel::{ForeignProgram, Place, becomes, entries, index_of, put, settings},
    shell::run_script,
};

const CONNTRACK: &str = "/proc/sys/net/netfilter/nf_conntrack";

pub fn scenarios() -> Vec<Scenario> {
    [
        Scenario::new(init_container_sets_conntrack_up_and_cleanup_restores_it),
        Scenario::new(ipsec_policy_is_an_obstacle),
        Scenario::new(filters_and_shapers_guard_their_devices),
    ]
    .map(|scenario| {
        scenario
            .on_manifests()
            .only(Shape::is_default)
            .in_one_family()
    })
    .into()
}

fn init_container_sets_conntrack_up_and_cleanup_restores_it(_: &Lab) -> Result<()> {
    let machine = Machine::new("fresh", OUTSIDE_SERVERS.host(99))?;
    let read = format!(
        "cat {CONNTRACK}_tcp_be_liberal {CONNTRACK}_tcp_timeout_established {CONNTRACK}_tcp_timeout_close_wait"
    );
    let read = || machine.run(&read);
    let init = "$sluice --init-only --conntrack-max-per-core=0";
    let succeeds = |script: &str| {
        let output = run_script(&machine, script)?;
        ensure!(output == "status 0\n", "{script}: {output}");
        Ok(())
    };
    let before = read()?;

    succeeds(&format!("umount /sys/fs/bpf && {init}"))?;
    ensure!(read()? == "0\n86400\n3600\n", "{}", read()?);
    succeeds(&format!(
        "{init} --conntrack-tcp-timeout-established=48h --conntrack-tcp-be-liberal"
    ))?;
    ensure!(read()? == "1\n172800\n3600\n", "{}", read()?);

    let in_a_container = "mount --bind -o ro /proc/sys /proc/sys && $0 cleanup";
    let output = run_script(
        &machine,
        &format!("unshare --mount sh -c '{in_a_container}' $sluice"),
    )?;
    ensure!(
        output.contains("`sysctl -w net.netfilter.nf_conntrack_tcp_be_liberal=0`")
            && output.ends_with("status 1\n"),
        "{output}"
    );
    succeeds("$sluice cleanup")?;
    ensure!(read()? == before, "after cleanup: {}", read()?);
    Ok(())
}

fn ipsec_policy_is_an_obstacle(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    let obstacles_are =
        |expected| becomes("obstacles", &expected, || Ok(settings(node)?.obstacles));
    obstacles_are(FastPathBlockers::empty())?;
    let epoch = settings(node)?.epochs.routes;

    // Nothing updates it afterwards, and the sweeper would take it for a connection that is stuck.
    put(
        node,
        "fast",
        &Tuple::default(),
        &FastEntry {
            is_liberal: 1,
            ..FastEntry::default()
        },
    )?;
    node.ip("xfrm policy add src 192.0.2.1 dst 192.0.2.2 dir fwd")?;
    obstacles_are(FastPathBlockers::IPSEC)?;
    eventually("a new epoch begins", || {
        ensure!(settings(node)?.epochs.routes != epoch);
        Ok(())
    })?;
    ensure!(
        entries::<Tuple, FastEntry>(node, "fast")?.is_empty(),
        "the fast path has entries"
    );
    node.agent.logs(&["IPsec", "kernel path"])?;

    node.ip("xfrm policy flush")?;
    obstacles_are(FastPathBlockers::empty())
}

fn filters_and_shapers_guard_their_devices(lab: &Lab) -> Result<()> {
    const IN: DeviceRole = DeviceRole::GUARDED_IN;
    const OUT: DeviceRole = DeviceRole::GUARDED_OUT;
    const NONE: DeviceRole = DeviceRole::empty();

    let node = lab.node(0);
    node.ip(
        "link add switch up type bridge\nlink add port up master switch type veth peer name far",
    )?;
    let index = index_of(node, "port")?;
    let guard = || {
        let devices = entries::<u32, Device>(node, "devices")?;
        let statuses = entries::<u32, Attachment>(node, "attachments")?;
        let device = devices
            .iter()
            .find(|it| it.0 == index)
            .context("no entry")?;
        let status = statuses
            .iter()
            .find(|it| it.0 == index)
            .context("no status")?;
        Ok((
            device.1.role & (IN | OUT),
            status.1.guard.as_str().to_owned(),
        ))
    };
    let is = |role, reason: &str| becomes("the port's guard", &(role, reason.to_owned()), guard);
    is(NONE, "")?;

    let filter = "u32 match u32 0 0";
    for (commands, role, reason) in [
        (
            "qdisc add dev port root tbf rate 1mbit burst 9k limit 9k".to_owned(),
            OUT,
            "a tbf qdisc on egress",
        ),
        (
            "qdisc replace dev port root handle 9: pfifo; qdisc add dev port ingress".to_owned(),
            NONE,
            "",
        ),
        (
            format!("filter add dev port ingress {filter}"),
            IN,
            "a u32 filter on ingress",
        ),
        (
            "qdisc del dev port ingress; qdisc add dev switch clsact".to_owned(),
            NONE,
            "",
        ),
        (
            format!("filter add dev switch egress {filter}"),
            OUT,
            "a u32 filter on egress of switch",
        ),
        (
            format!("filter del dev switch egress; filter add dev switch ingress {filter}"),
            IN,
            "a u32 filter on ingress of switch",
        ),
        ("qdisc del dev switch clsact".to_owned(), NONE, ""),
    ] {
        for command in commands.split(';') {
            node.run(&format!("tc {command}"))?;
        }
        is(role, reason).context(commands)?;
    }

    let epoch = settings(node)?.epochs.routes;
    let foreign = (ForeignProgram::new(None)?.on(node, "port", Ingress, Place::Last)?).on(
        node,
        "port",
        Egress,
        Place::Last,
    )?;
    is(
        IN | OUT,
        "a TCX program on ingress, a TCX program on egress",
    )?;
    becomes("the epoch's change", &true, || {
        Ok(settings(node)?.epochs.routes != epoch)
    })?;
    drop(foreign);
    is(NONE, "")?;
    node.ip("link delete port\nlink delete switch")
}
