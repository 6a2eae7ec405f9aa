//! The agent's command line: Sluice's own flags, and kube-proxy's as pflag reads them.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, ValueEnum,
    builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser},
};
use proxy_common::balance::Algorithm;

use super::settings::{Kind, SETTINGS, Setting};

#[derive(Args)]
#[command(args_override_self = true, mut_args(as_pflag))]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Flags {
    /// A KubeProxyConfiguration, or a ConfigMap that holds one. It takes the place of
    /// kube-proxy's flags, but for --hostname-override and those for logging
    #[arg(long, value_name = "FILE")]
    pub config: Option<OsString>,
    /// The API server's URL, in place of the kubeconfig's. Of several, each is used until it fails
    #[arg(long, value_name = "URL,...")]
    pub master: Option<String>,
    /// Read Services, EndpointSlices and Nodes from this folder, not from an API server
    #[arg(long, value_name = "DIR")]
    pub manifests: Option<PathBuf>,
    /// Which flows skip netfilter
    #[arg(long, value_enum, default_value_t)]
    pub fast_path: FastPathFlag,
    /// Run the fast path for transit traffic in native XDP on these devices
    #[arg(long, value_name = "DEV", value_delimiter = ',')]
    pub xdp: Vec<String>,
    /// How backends are picked for a Service that has no annotation sluice/algorithm
    #[arg(long, value_name = "NAME", default_value = "random", value_parser = algorithm())]
    pub algorithm: Algorithm,
    /// Pass over backends that stop answering, in Services that have no annotation sluice/failover
    #[arg(long)]
    pub failover: bool,
    /// Room for flows on the fast path [default: 65536, or 1048576 with --fast-path=all or --xdp]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(16..=1 << 24))]
    pub max_flows: Option<u32>,
    /// Count flows, bytes and failed connects for each of up to this many Services
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=4096))]
    pub service_metrics: u16,
    /// Open no port, and leave kube-proxy's rules alone. For `sluice cleanup --after-kube-proxy`.
    #[arg(long, hide = true)]
    pub stand_in: bool,
    /// Attach as on a kernel without TCX. For tests.
    #[arg(long, hide = true)]
    pub prefer_clsact: bool,
    /// Give flows source ports only from 1024 to this one. For tests.
    #[arg(long, hide = true, default_value_t = u16::MAX, value_parser = clap::value_parser!(u16).range(1024..))]
    pub last_source_port: u16,
    /// Have the API server end each watch after this long. For tests.
    #[arg(long, hide = true, value_parser = clap::value_parser!(u32).range(1..=600))]
    pub watch_seconds: Option<u32>,

    /// Do what `sluice cleanup` does, and end
    #[arg(long)]
    pub cleanup: bool,
    /// Mount bpffs if it is missing, set the conntrack sysctls, and end
    #[arg(long)]
    pub init_only: bool,
    /// Write the configuration with its defaults to this file, and end
    #[arg(long, value_name = "FILE")]
    pub write_config_to: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub healthz_port: Option<u16>,
    #[arg(long, hide = true)]
    pub metrics_port: Option<u16>,
    /// kube-proxy has these from a library, and does not read them either.
    #[arg(long = "boot-id-file", alias = "machine-id-file", hide = true)]
    _id_files: Option<OsString>,
    #[command(flatten)]
    pub settings: SettingFlags,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum FastPathFlag {
    /// None
    Off,
    /// Those that netfilter has passed, but for a packet now and then that it judges again
    Established,
    /// Those, and a pod's new flows whose like netfilter has passed within the last second
    #[default]
    Policy,
    /// All that can, from their first packet. For nodes with no NetworkPolicy or firewall
    All,
}

fn algorithm() -> impl TypedValueParser<Value = Algorithm> {
    PossibleValuesParser::new(Algorithm::ALL.map(Algorithm::name)).map(|name| {
        let mut all = Algorithm::ALL.into_iter();
        all.find(|known| known.name() == name).unwrap_or_default()
    })
}

/// Makes kube-proxy's command line one of `sluice run`. `--a_b` is `--a-b` there, too.
pub fn with_subcommand(arguments: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments: Vec<_> = arguments.into_iter().map(with_hyphens).collect();
    let is_kube_proxys = match arguments.as_slice() {
        [] => false,
        [program] => Path::new(program).ends_with("kube-proxy"),
        [_, first, ..] => {
            first.as_encoded_bytes().starts_with(b"-")
                && !matches!(first.to_str(), Some("-h" | "--help" | "-V" | "--version"))
        }
    };
    if is_kube_proxys {
        arguments.insert(1, "run".into());
    }
    arguments
}

fn with_hyphens(argument: OsString) -> OsString {
    let Some(flag) = argument.to_str().filter(|text| text.starts_with("--")) else {
        return argument;
    };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    (name.replace('_', "-") + value).into()
}

fn as_pflag(argument: Arg) -> Arg {
    match argument.get_action() {
        ArgAction::SetTrue => switch(argument)
            .value_parser(BoolishValueParser::new())
            .hide_default_value(true),
        _ => argument,
    }
}

/// Takes `--flag` and `--flag=false`, but never the next argument.
fn switch(argument: Arg) -> Arg {
    argument
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .hide_possible_values(true)
}

/// The text of each flag of [`SETTINGS`] that was given.
#[derive(Default)]
pub struct SettingFlags(BTreeMap<&'static str, String>);

impl SettingFlags {
    pub fn of(&self, setting: &Setting) -> Option<&str> {
        self.0.get(setting.flag?).map(String::as_str)
    }
}

fn argument(flag: &'static str, setting: &Setting) -> Arg {
    let argument = Arg::new(flag)
        .long(flag)
        .short((flag == "v").then_some('v'));
    let takes = |name| argument.clone().value_name(name).allow_hyphen_values(true);
    let argument = match setting.kind {
        Kind::Switch(_) => switch(argument),
        Kind::List | Kind::Gates => takes("LIST").action(ArgAction::Append),
        Kind::Integer(..) | Kind::Number(_) => takes("N"),
        Kind::Period(_) | Kind::Timeout(_) => takes("DURATION"),
        Kind::Text(_) | Kind::Choice(_) | Kind::Any => takes("TEXT"),
    };
    let Some(meaning) = setting.meaning else {
        return argument.hide(true);
    };
    let help = match setting.kind {
        Kind::Choice(choices) => format!("{meaning} [{}]", choices.join(", ")),
        Kind::Switch(false) | Kind::Text("") | Kind::List => meaning.to_owned(),
        kind => format!("{meaning} [default: {}]", kind.default()).replace('"', ""),
    };
    argument.help(help).help_heading("kube-proxy's settings")
}

impl Args for SettingFlags {
    fn augment_args(command: Command) -> Command {
        SETTINGS.iter().fold(command, |command, setting| {
            // Some flags set a field in more than one mode's block.
            let is_new = |flag: &&str| command.get_arguments().all(|arg| arg.get_id() != flag);
            match setting.flag.filter(is_new) {
                Some(flag) => command.arg(argument(flag, setting)),
                None => command,
            }
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self::default();
        flags.update_from_arg_matches(matches).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        for flag in SETTINGS.iter().filter_map(|setting| setting.flag) {
            if let Some(texts) = matches.get_many::<String>(flag) {
                self.0
                    .insert(flag, texts.cloned().collect::<Vec<_>>().join(","));
            }
        }
        Ok(())
    }
}
