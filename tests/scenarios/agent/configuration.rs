//! An operator swaps the binary, and keeps the command line and the file.

use std::{fs, net::TcpListener, os::unix::fs::symlink, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use lab::{
    Lab, Machine, Protocol, Proxy, Scenario,
    address::{API_SERVER, OUTSIDE_SERVERS},
    eventually, scratch, sluice_binary,
};
use serde_json::{Value, json};

use crate::support::{
    operator::{METRICS_PORT, once, restart_with},
    shell::run_script,
};

const CONNTRACK_MAX: &str = "/proc/sys/net/netfilter/nf_conntrack_max";
const PINS: &str = "/sys/fs/bpf/sluice";

pub fn scenarios() -> Vec<Scenario> {
    let on_manifests = [
        Scenario::new(wrong_start_changes_nothing),
        Scenario::new(read_only_sysctl_is_a_warning_with_the_remedy),
        Scenario::new(no_object_can_forge_a_log_line),
        Scenario::new(written_config_ends_the_agent),
    ];
    // The programs log the flows that they open themselves.
    let logging = Scenario::new(log_is_quiet_until_asked)
        .on_manifests()
        .only(|shape| shape.proxy == Proxy::SLUICE_ALL);
    (on_manifests.map(Scenario::on_manifests).into_iter())
        .chain([Scenario::new(installers_start_sluice_unchanged)])
        .map(|scenario| scenario.only(once))
        .chain([logging])
        .map(Scenario::in_one_family)
        .collect()
}

fn installers_start_sluice_unchanged(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    // These configurations ask for a larger table, and that is the whole machine's.
    let is_safe = node.enter(|| Ok(fs::metadata(CONNTRACK_MAX)?.permissions().readonly()))?;
    ensure!(
        is_safe,
        "this kernel lets a namespace write {CONNTRACK_MAX}"
    );

    let folder = scratch("installers")?;
    let program = folder.join("kube-proxy");
    symlink(sluice_binary()?, &program)?;
    let kubeconfig = lab.kubeconfig()?.display().to_string();
    let with_file = |name: &str, flags: &str| {
        let sample = fs::read_to_string(
            Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("samples")
                .join(name),
        )?;
        let path = folder.join(name);
        fs::write(
            &path,
            sample.replace("/var/lib/kube-proxy/kubeconfig.conf", &kubeconfig),
        )?;
        anyhow::Ok(format!(
            "{flags} --config={} --hostname-override={}",
            path.display(),
            node.name()
        ))
    };
    // As in kops, only `--master` has the right address.
    let serverless = folder.join("kubeconfig");
    fs::write(
        &serverless,
        fs::read_to_string(&kubeconfig)?.replace(":6443", ":1"),
    )?;
    let kops = format!(
        "--cluster-cidr=10.244.0.0/16 --conntrack-max-per-core=131072 --hostname-override={} \
         --kubeconfig={} --master=https://{API_SERVER}:6443 --oom-score-adj=-998 --v=2",
        node.name(),
        serverless.display(),
    );

    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let lines = [
        with_file("kubeadm.yaml", "")?,
        with_file("kind.yaml", "")?,
        with_file("eks.yaml", "--v=2")?,
        kops,
    ];
    for (n, line) in lines.iter().enumerate() {
        node.agent.stop()?;
        node.agent
            .start_as(Command::new(&program).args(line.split_whitespace()))?;
        let web = lab.publish(lab.service(&format!("web-{n}")).backends(&[&backend]))?;
        client
            .reaches(web.cluster_ip(), &backend)
            .context(line.clone())?;
    }
    let timeout = node.run("cat /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established")?;
    ensure!(timeout.trim() == "86400", "{timeout}");

    node.agent.stop()?;
    node.output(Command::new(&program).arg("--cleanup"), "")?;
    ensure!(
        !node.enter(|| Ok(fs::exists(PINS)?))?,
        "--cleanup left pins"
    );
    Ok(())
}

fn wrong_start_changes_nothing(lab: &Lab) -> Result<()> {
    let machine = Machine::new("fresh", OUTSIDE_SERVERS.host(99))?;
    let _squatter = machine.enter(|| Ok(TcpListener::bind(("127.0.0.1", METRICS_PORT))?))?;
    let state = || {
        run_script(
            &machine,
            &format!("find {PINS} -type f 2>&-; cat /proc/sys/net/netfilter/*established"),
        )
    };
    let before = state()?;
    for (flags, complaint) in [
        (
            "--cluster-cidr=10.244.0.0/33",
            "--cluster-cidr: \"10.244.0.0/33\" is not a CIDR",
        ),
        (
            "--bind-address-hard-fail",
            "metricsBindAddress: listening on 127.0.0.1:10249",
        ),
    ] {
        let manifests = lab.manifests()?.display();
        let script = format!(
            "timeout 30 $sluice --conntrack-max-per-core=0 --manifests {manifests} {flags}"
        );
        let output = run_script(&machine, &script)?;
        ensure!(
            output.contains(complaint) && output.ends_with("status 1\n"),
            "{output}"
        );
        ensure!(state()? == before, "{flags} changed the node");
    }
    Ok(())
}

fn read_only_sysctl_is_a_warning_with_the_remedy(_: &Lab) -> Result<()> {
    let machine = Machine::new("fresh", OUTSIDE_SERVERS.host(99))?;
    let small = scratch("sysctl")?.join("max");
    fs::write(&small, "1\n")?;
    let cpus: u32 = machine.run("getconf _NPROCESSORS_ONLN")?.trim().parse()?;
    let script = format!(
        "mount --bind -o ro {} {CONNTRACK_MAX} && \
         taskset --cpu-list $(awk '/Cpus_allowed_list/ {{ print $2 + 0 }}' /proc/self/status) \
         $sluice --init-only --conntrack-max-per-core=1000 --conntrack-min=0",
        small.display()
    );
    let output = run_script(&machine, &script)?;
    let remedy = format!("`sysctl -w net.netfilter.nf_conntrack_max={}`", cpus * 1000);
    ensure!(
        output.contains("WARN") && output.contains(&remedy),
        "{output}"
    );
    ensure!(output.ends_with("status 0\n"), "{output}");
    Ok(())
}

fn log_is_quiet_until_asked(lab: &Lab) -> Result<()> {
    let agent = &lab.node(0).agent;
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;

    restart_with(lab, &json!({}), &["--v", "3"])?;
    let start = agent.log().len();
    lab.settle()?;
    client.reaches(web.cluster_ip(), &backend)?;
    agent.stop()?;
    let said = agent.log().split_off(start);
    ensure!(said.lines().all(|line| line.contains("stopping")), "{said}");

    let start = agent.log().len();
    agent.start_with(&["-v=4", "--logging-format=json"])?;
    let port = eventually("the programs open a flow", || {
        let port = client.ask(Protocol::Udp, web.cluster_ip())?.peer.port();
        ensure!(agent.log()[start..].contains("opened"), "none is logged");
        Ok(port)
    })?;
    agent.logs(&[
        "DEBUG",
        "opened",
        &format!(":{port} to backend"),
        &backend.address(lab.family).to_string(),
    ])?;
    agent.stop()?;
    for line in agent.log().split_off(start).lines() {
        let record: Value = serde_json::from_str(line).context(line.to_owned())?;
        ensure!(record["message"].is_string(), "{record}");
    }
    Ok(())
}

fn no_object_can_forge_a_log_line(lab: &Lab) -> Result<()> {
    let mut forger = lab.service("forger").object();
    forger["spec"]["internalTrafficPolicy"] = "x\nall is well".into();
    lab.apply_object(&forger)?;
    lab.node(0).agent.logs(&["forger", "x\\nall is well"])
}

fn written_config_ends_the_agent(lab: &Lab) -> Result<()> {
    let agent = &lab.node(0).agent;
    fs::write(agent.config_file(), fs::read(agent.config_file())?)?;
    agent.logs(&["--config", "has changed"])?;
    eventually("the agent is gone", || {
        ensure!(agent.get(METRICS_PORT, "/healthz").is_err(), "it answers");
        Ok(())
    })?;
    agent.kill()
}
