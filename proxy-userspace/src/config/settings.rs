//! Every setting of kube-proxy: its field in the file, its flag, its type and its default.

use std::time::Duration;

use serde_json::{Value, json};

use self::Kind::{Any, Choice, Gates, Integer, List, Number, Period, Switch, Text, Timeout};

pub struct Setting {
    pub field: &'static str,
    pub flag: Option<&'static str>,
    pub kind: Kind,
    /// A setting that has none means nothing to Sluice.
    pub meaning: Option<&'static str>,
}

/// A type, with the default.
#[derive(Clone, Copy)]
pub enum Kind {
    Switch(bool),
    Text(&'static str),
    /// The first is the default.
    Choice(&'static [&'static str]),
    /// The default, the least and the most.
    Integer(i32, i32, i32),
    Number(u32),
    /// A duration, where zero stands for the default.
    Period(&'static str),
    /// A duration, where zero stands for the kernel's value.
    Timeout(&'static str),
    List,
    Gates,
    Any,
}

const fn count(default: i32) -> Kind {
    Integer(default, 0, i32::MAX)
}

macro_rules! settings {
    ($($field:literal $(--$flag:literal)? : $kind:expr $(=> $meaning:literal)?;)+) => {
        pub const SETTINGS: &[Setting] = &[$(Setting {
            field: $field,
            flag: settings!(@optional $($flag)?),
            kind: $kind,
            meaning: settings!(@optional $($meaning)?),
        }),+];
    };
    (@optional) => { None };
    (@optional $text:literal) => { Some($text) };
}

settings! {
    "hostnameOverride" --"hostname-override": Text("") => "This node's name, if not the host name";
    "clientConnection.kubeconfig" --"kubeconfig": Text("")
        => "A kubeconfig file, if not the pod's service account";
    "mode" --"proxy-mode": Choice(&["iptables", "ipvs", "nftables"])
        => "The mode of kube-proxy whose defaults apply";
    "clusterCIDR" --"cluster-cidr": Text("") => "The pods' range, or one of each family";
    "detectLocalMode" --"detect-local-mode":
        Choice(&["ClusterCIDR", "NodeCIDR", "BridgeInterface", "InterfaceNamePrefix"])
        => "How to tell that a client is a pod";
    "detectLocal.bridgeInterface" --"pod-bridge-interface": Text("") => "The pods' bridge";
    "detectLocal.interfaceNamePrefix" --"pod-interface-name-prefix": Text("")
        => "How the names of the pods' devices start";
    "nodePortAddresses" --"nodeport-addresses": List
        => "Which addresses have NodePorts: CIDRs, primary, localhost or all";
    "iptables.localhostNodePorts" --"iptables-localhost-nodeports": Switch(true)
        => "Whether 127.0.0.1 has NodePorts, in mode iptables";
    "iptables.masqueradeAll" --"masquerade-all": Switch(false)
        => "Masquerade all traffic to ClusterIPs";
    "nftables.masqueradeAll" --"masquerade-all": Switch(false) => "The same, in mode nftables";
    "iptables.masqueradeBit" --"iptables-masquerade-bit": Integer(14, 0, 31)
        => "The bit of the firewall mark that tells the CNI to leave masquerading to the proxy";
    "nftables.masqueradeBit": Integer(14, 0, 31) => "The same, in mode nftables";
    "bindAddress" --"bind-address": Text("0.0.0.0")
        => "The node's primary address, if not the Node's";
    "healthzBindAddress" --"healthz-bind-address": Text("")
        => "Where /healthz and /livez are served, if not on 0.0.0.0:10256";
    "metricsBindAddress" --"metrics-bind-address": Text("")
        => "Where /metrics is served, if not on 127.0.0.1:10249";
    "bindAddressHardFail" --"bind-address-hard-fail": Switch(false)
        => "End if one of those two cannot be bound, and do not retry";
    "iptables.syncPeriod" --"iptables-sync-period": Period("30s")
        => "A change that waits twice this long makes the agent unhealthy";
    "nftables.syncPeriod" --"iptables-sync-period": Period("30s") => "The same, in mode nftables";
    "ipvs.syncPeriod" --"ipvs-sync-period": Period("30s") => "The same, in mode ipvs";
    "conntrack.maxPerCore" --"conntrack-max-per-core": count(32_768)
        => "Raise nf_conntrack_max to this for each CPU; 0 leaves it";
    "conntrack.min" --"conntrack-min": count(131_072) => "Raise nf_conntrack_max to at least this";
    "conntrack.tcpEstablishedTimeout" --"conntrack-tcp-timeout-established": Timeout("24h0m0s")
        => "How long a TCP connection may be idle";
    "conntrack.tcpCloseWaitTimeout" --"conntrack-tcp-timeout-close-wait": Timeout("1h0m0s")
        => "How long a half-closed one may";
    "conntrack.udpTimeout" --"conntrack-udp-timeout": Timeout("0s")
        => "How long an unanswered UDP flow may; 0 is the kernel's value";
    "conntrack.udpStreamTimeout" --"conntrack-udp-timeout-stream": Timeout("0s")
        => "How long an answered one may";
    "conntrack.tcpBeLiberal" --"conntrack-tcp-be-liberal": Switch(false)
        => "Set nf_conntrack_tcp_be_liberal";
    "oomScoreAdj" --"oom-score-adj": Integer(-999, -1000, 1000) => "The agent's oom_score_adj";
    "logging.format" --"logging-format": Choice(&["text", "json"]) => "The form of the log";
    "logging.verbosity" --"v": count(0)
        => "How much to log: from 4 on, debug events, the programs' too";

    "clientConnection.acceptContentTypes": Text("");
    "clientConnection.burst" --"kube-api-burst": count(10);
    "clientConnection.contentType" --"kube-api-content-type":
        Text("application/vnd.kubernetes.protobuf");
    "clientConnection.qps" --"kube-api-qps": Number(5);
    "configSyncPeriod" --"config-sync-period": Period("15m0s");
    "enableProfiling" --"profiling": Switch(false);
    "featureGates" --"feature-gates": Gates;
    "iptables.minSyncPeriod" --"iptables-min-sync-period": Period("1s");
    "ipvs.excludeCIDRs" --"ipvs-exclude-cidrs": List;
    "ipvs.minSyncPeriod" --"ipvs-min-sync-period": Period("0s");
    "ipvs.scheduler" --"ipvs-scheduler": Text("");
    "ipvs.strictARP" --"ipvs-strict-arp": Switch(false);
    "ipvs.tcpFinTimeout" --"ipvs-tcpfin-timeout": Period("0s");
    "ipvs.tcpTimeout" --"ipvs-tcp-timeout": Period("0s");
    "ipvs.udpTimeout" --"ipvs-udp-timeout": Period("0s");
    "logging.flushFrequency" --"log-flush-frequency": Any;
    "logging.options.json.infoBufferSize" --"log-json-info-buffer-size": Any;
    "logging.options.json.splitStream" --"log-json-split-stream": Switch(false);
    "logging.options.text.infoBufferSize" --"log-text-info-buffer-size": Any;
    "logging.options.text.splitStream" --"log-text-split-stream": Switch(false);
    "logging.vmodule" --"vmodule": Any;
    "nftables.minSyncPeriod": Period("1s");
    "portRange" --"proxy-port-range": Text("");
    "showHiddenMetricsForVersion" --"show-hidden-metrics-for-version": Text("");
    "windowsRunAsService": Switch(false);
    "winkernel.enableDSR": Switch(false);
    "winkernel.forwardHealthCheckVip": Switch(false);
    "winkernel.networkName": Text("");
    "winkernel.rootHnsEndpointName": Text("");
    "winkernel.sourceVip": Text("");
}

impl Setting {
    /// Whether its flag counts beside `--config`.
    pub fn overrides_file(&self) -> bool {
        self.field == "hostnameOverride" || self.field.starts_with("logging.")
    }
}

impl Kind {
    pub fn default(self) -> Value {
        match self {
            Switch(default) => default.into(),
            Text(default) | Period(default) | Timeout(default) => default.into(),
            Choice(choices) => choices.first().copied().into(),
            Integer(default, ..) => default.into(),
            Number(default) => default.into(),
            List => json!([]),
            Gates => json!({}),
            Any => Value::Null,
        }
    }

    /// What a flag's text would be in the file. Text that makes no sense is left for `check`.
    pub fn read(self, text: &str) -> Value {
        let items = || text.split(',').map(str::trim).filter(|s| !s.is_empty());
        match (self, text) {
            (Switch(_), "1" | "t" | "T" | "true" | "True" | "TRUE") => true.into(),
            (Switch(_), "0" | "f" | "F" | "false" | "False" | "FALSE") => false.into(),
            (Integer(..), _) => text.parse::<i64>().map_or(text.into(), Value::from),
            (Number(_), _) => text.parse::<f64>().map_or(text.into(), Value::from),
            (List, _) => items().collect(),
            (Gates, _) => items()
                .map(|gate| gate.split_once('=').unwrap_or((gate, "")))
                .map(|(name, state)| (name.trim(), Switch(false).read(state.trim())))
                .collect(),
            _ => text.into(),
        }
    }

    /// Returns `None` for a value that stands for the default, as most of kubeadm's file does.
    pub fn check(self, value: Value) -> Result<Option<Value>, String> {
        let is_blank = match (self, &value) {
            (_, Value::Null) => true,
            (Switch(_), Value::Bool(_)) => false,
            (Text(_), Value::String(text)) => text.is_empty(),
            (Choice(choices), Value::String(text)) if choices.contains(&text.as_str()) => false,
            (Choice(_), Value::String(text)) if text.is_empty() => true,
            (Integer(_, least, most), Value::Number(number))
                if (number.as_i64()).is_some_and(|n| (least.into()..=most.into()).contains(&n)) =>
            {
                false
            }
            (Number(_), Value::Number(number)) => number.as_f64() == Some(0.0),
            (Period(_), Value::String(text)) => text.is_empty() || parse_duration(text)?.is_zero(),
            (Timeout(_), Value::String(text)) => parse_duration(text).map(|_| false)?,
            (List, Value::Array(items)) if items.iter().all(Value::is_string) => items.is_empty(),
            (Gates, Value::Object(gates)) if gates.values().all(Value::is_boolean) => false,
            (Any, _) => value == 0 || value == "0",
            _ => return Err(format!("{value} is not {}", self.expectation())),
        };
        Ok((!is_blank).then_some(value))
    }

    fn expectation(self) -> String {
        match self {
            Switch(_) => "true or false".into(),
            Text(_) | Any => "a string".into(),
            Choice(choices) => format!("one of {}", choices.join(", ")),
            Integer(_, least, most) => format!("a whole number from {least} to {most}"),
            Number(_) => "a number".into(),
            Period(_) | Timeout(_) => A_DURATION.into(),
            List => "a list of strings".into(),
            Gates => "a map of names to true or false".into(),
        }
    }
}

const A_DURATION: &str = "a duration such as 30s or 1h30m";

/// In Go's notation.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match text.parse::<kube::core::Duration>() {
        Ok(duration) if duration.is_negative() => Err(format!("{text:?} is negative")),
        Ok(duration) => Ok(duration.into()),
        Err(_) => Err(format!("{text:?} is not {A_DURATION}")),
    }
}
