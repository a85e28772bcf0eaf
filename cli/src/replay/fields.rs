//! Chooses which of a log's fields are the time, the key and the cost, and converts their values to
//! a request.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashSet;

use super::address::find_addresses;
use super::request::Request;
use super::time::{self, TimeParser};
use crate::text::quote_bytes;

#[derive(clap::Args)]
#[group(id = "fields")]
pub struct Options {
    /// A custom line format, with $name for each field, as in nginx's log_format. $_ skips any text
    #[arg(long, value_name = "PATTERN")]
    pub pattern: Option<String>,
    /// The field with the key, or address, forwarded, user, path or agent. In JSON, a dot selects a
    /// nested field
    #[arg(long, value_name = "FIELD")]
    key: Option<String>,
    /// Counts every request under one key
    #[arg(long, conflicts_with = "key")]
    one_key: bool,
    /// The field with the time
    #[arg(long, value_name = "FIELD")]
    time: Option<String>,
    /// The field with the cost, such as bytes. Without it, a request costs 1
    #[arg(long, value_name = "FIELD")]
    cost: Option<String>,
    /// The strptime format of times that are not Unix times, ISO 8601 or in the access log format
    #[arg(long, value_name = "FORMAT")]
    time_format: Option<String>,
    /// Treats times in whole seconds as exact, and does not spread a key's requests over their
    /// second
    #[arg(long)]
    exact_times: bool,
}

/// The standard names of a time field, normalized by [`normalize_name`]. Among equally precise
/// fields, the first is chosen. Precision beyond milliseconds is ignored, so that a request's start
/// in milliseconds is preferred to its end in microseconds.
const TIME_NAMES: &[&str] = &[
    "requestcreationtime",
    "timestamp",
    "ts",
    "timeiso8601",
    "timelocal",
    "msec",
    "datetime",
    "starttime",
    "startutc",
    "timestampms",
    "timems",
    "time",
    "date",
];
/// Groups of normalized names for the key field. The key comes from the first group of which the
/// log has a field. Client names precede peer names, because a server that logs both is behind a
/// proxy.
const KEY_NAMES: &[&[&str]] = &[
    &["key"],
    &[
        "clientip",
        "requestclientip",
        "clienthost",
        "cip",
        "realip",
        "httprequestremoteip",
    ],
    &[
        "remoteaddr",
        "remoteip",
        "requestremoteip",
        "downstreamremoteaddress",
        "ip",
        "ipaddress",
    ],
    &["address", "client"],
    &["user", "userid", "apikey"],
];
/// The normalized names of a field that holds `X-Forwarded-For`.
const FORWARDED_NAMES: &[&str] = &[
    "proxiedfor",
    "forwarded",
    "xforwardedfor",
    "httpxforwardedfor",
    "csxforwardedfor",
    "requestheadersxforwardedfor",
];
/// Each alias that `--key` and `--cost` accept in any format, with its key form and the normalized
/// names of its fields.
const ALIASES: &[(&str, KeyForm, &[&str])] = &[
    ("forwarded", KeyForm::LastAddress, FORWARDED_NAMES),
    ("first_address", KeyForm::FirstAddress, &[LINE_FIELD]),
    (
        "address",
        KeyForm::FirstInList,
        &["address", "cip", "remoteaddr"],
    ),
    (
        "user",
        KeyForm::NonMissing,
        &["user", "csusername", "remoteuser"],
    ),
    (
        "path",
        KeyForm::Path,
        &["path", "csuristem", "uri", "requesturi", "request"],
    ),
    (
        "agent",
        KeyForm::Verbatim,
        &["agent", "useragent", "csuseragent", "httpuseragent"],
    ),
    (
        "bytes",
        KeyForm::NonMissing,
        &["bytes", "scbytes", "bodybytessent"],
    ),
];
/// The name of the pseudo-field that holds the entire line, in a built-in line format.
pub const LINE_FIELD: &str = "line";
/// The key of every request under `--one-key`.
const ONE_KEY: &[u8] = b"(all)";
const MAX_LISTED_NAMES: usize = 40;

/// The number of fields that can be selected.
pub const SLOT_COUNT: usize = 5;
/// The selected fields of one line: the time, the date that a time of day needs, the key, the
/// address that replaces a missing key, and the cost.
pub type Values<'a> = [Option<Cow<'a, [u8]>>; SLOT_COUNT];
/// The name and the value of every field in one line of a log's sample.
pub type Record = Vec<(String, Vec<u8>)>;

/// Which part of a field is the key.
#[derive(Clone, Copy, PartialEq)]
enum KeyForm {
    /// The entire value. `-` counts as missing.
    NonMissing,
    /// The entire value. `-` is a valid key.
    Verbatim,
    FirstInList,
    FirstAddress,
    /// The last address, which the nearest proxy has appended.
    LastAddress,
    /// The target of a request line or a URL, without its query.
    Path,
}

/// The fields of one log that were chosen as the time, the key and the cost.
pub struct Selection {
    /// The field for each slot of [`Values`].
    pub names: [Option<String>; SLOT_COUNT],
    key_form: KeyForm,
    /// The value of `--key`, or by default the name of the key field.
    pub key_name: String,
    /// The number of seconds to which times are rounded, or 0 if they are treated as exact.
    pub resolution_seconds: u32,
    /// The report's text about the chosen fields. Empty for a trace.
    pub description: String,
    /// Advice about fields that were not chosen.
    pub notes: Vec<String>,
}

impl Options {
    pub fn create_time_parser(&self) -> TimeParser<'_> {
        TimeParser::new(self.time_format.as_deref())
    }
}

/// Returns the letters and digits of `name` in lower case, so that `Client IP`, `client_ip` and
/// `client.ip` are equal.
fn normalize_name(name: &str) -> String {
    name.chars()
        .filter(|character| character.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

/// Returns whether `name` is the field in `--time`, or without that option, a standard name for a
/// time.
pub fn is_time_name(name: &str, options: &Options) -> bool {
    options.time.as_deref().map_or_else(
        || TIME_NAMES.contains(&&*normalize_name(name)),
        |time| time == name,
    )
}

fn get_value<'a>(record: &'a Record, name: &str) -> Option<&'a [u8]> {
    record
        .iter()
        .find(|field| field.0 == name)
        .map(|field| &*field.1)
}

fn is_missing(value: &[u8]) -> bool {
    matches!(value, b"" | b"-")
}

/// The records of a log's first lines.
struct Sample<'a> {
    records: &'a [Record],
    /// Each distinct field name, and its normalized form.
    names: Vec<(&'a str, String)>,
}

impl<'a> Sample<'a> {
    fn new(records: &'a [Record]) -> Self {
        let mut seen = HashSet::default();
        let names = records
            .iter()
            .flatten()
            .map(|field| field.0.as_str())
            .filter(|name| !name.is_empty() && seen.insert(*name));
        Self {
            records,
            names: names.map(|name| (name, normalize_name(name))).collect(),
        }
    }

    /// Returns the fields that match any of `normalized_names`, in the order of that list.
    fn find_all(&self, normalized_names: &[&str]) -> Vec<&'a str> {
        let find = |normalized_name| {
            self.names
                .iter()
                .filter(move |name| name.1 == normalized_name)
                .map(|name| name.0)
        };
        normalized_names.iter().copied().flat_map(find).collect()
    }

    /// Returns the field and the key form for `name`, which is an alias or a field name from the
    /// command line.
    fn resolve(&self, name: &str) -> Result<(&'a str, KeyForm)> {
        let exact = self
            .names
            .iter()
            .map(|field| field.0)
            .find(|&field| field == name);
        let alias = ALIASES.iter().find(|alias| alias.0 == name);
        let aliased = alias.and_then(|&(_, form, names)| {
            let fields = self.find_all(names);
            let populated = fields
                .iter()
                .find(|field| self.iter_values(field).any(|value| !is_missing(value)));
            Some((*populated.or(fields.first())?, form))
        });
        let find_by_name = || {
            exact
                .or_else(|| self.find_all(&[&normalize_name(name)]).first().copied())
                .map(|field| (field, KeyForm::NonMissing))
        };
        aliased
            .or_else(find_by_name)
            .with_context(|| format!("there is no field {name:?}; {}", self.list_names()))
    }

    fn list_names(&self) -> String {
        let names = Vec::from_iter(self.names.iter().map(|name| name.0).take(MAX_LISTED_NAMES));
        format!(
            "the fields are {}{}",
            names.join(", "),
            if self.names.len() > names.len() {
                " and more"
            } else {
                ""
            }
        )
    }

    fn iter_values(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.records
            .iter()
            .filter_map(move |record| get_value(record, name))
    }

    /// Returns each valid time in the field `name`, in nanoseconds and as text. `date` names the
    /// field that completes a time of day.
    fn parse_times(
        &self,
        name: &str,
        date: Option<&str>,
        time_parser: &mut TimeParser<'_>,
    ) -> Vec<(u64, Cow<'a, [u8]>)> {
        let parse_record = |record: &'a Record| {
            let text = join_date(
                date.and_then(|date| get_value(record, date)),
                get_value(record, name)?,
            );
            Some((time_parser.try_parse(&text)?, text))
        };
        self.records.iter().filter_map(parse_record).collect()
    }

    /// Returns the field in `--time`, or else the most precise field with a standard name. A number
    /// that falls in 1970 is more likely a duration, so such a field has the lowest priority.
    fn choose_time(&self, date: Option<&str>, options: &Options) -> Result<&'a str> {
        if let Some(name) = &options.time {
            return Ok(self.resolve(name)?.0);
        }
        let time_parser = &mut options.create_time_parser();
        let mut get_precision = |name: &str| {
            let parsed_times = self.parse_times(name, date, time_parser);
            let dated = Vec::from_iter(
                parsed_times
                    .iter()
                    .map(|time| time.0)
                    .filter(|&time| !time::is_in_1970(time)),
            );
            let is_dated = 2 * dated.len() > self.iter_values(name).count();
            dated
                .into_iter()
                .map(|time| time::count_decimals(time).min(3))
                .max()
                .filter(|_| is_dated)
        };
        let standard_fields = self.find_all(TIME_NAMES);
        let finest = standard_fields
            .iter()
            .rev()
            .filter_map(|&name| Some((name, get_precision(name)?)))
            .max_by_key(|time| time.1);
        if let Some((name, _)) = finest {
            return Ok(name);
        }
        // A number under another name could be an identifier, so only a formatted date is accepted.
        let has_colon = |name: &str| self.iter_values(name).any(|value| value.contains(&b':'));
        let others = self
            .names
            .iter()
            .map(|name| name.0)
            .filter(|name| has_colon(name) && get_precision(name).is_some());
        match Vec::from_iter(others)[..] {
            [only] => Ok(only),
            [] => standard_fields.first().copied().with_context(|| {
                format!(
                    "no field has a standard name for the time; choose one with --time; {}",
                    self.list_names()
                )
            }),
            ref several => {
                bail!(
                    "the time is ambiguous; choose --time {}",
                    several.join(" or --time ")
                )
            }
        }
    }

    fn choose_key(&self) -> Result<(&'a str, KeyForm)> {
        let find_populated = |names: &[&str]| {
            let mut fields = self.find_all(names);
            fields.retain(|field| self.iter_values(field).any(|value| !is_missing(value)));
            Some(fields).filter(|fields| !fields.is_empty())
        };
        let Some(fields) = KEY_NAMES.iter().find_map(|names| find_populated(names)) else {
            let forwarded =
                find_populated(FORWARDED_NAMES).map(|fields| (fields[0], KeyForm::LastAddress));
            let find_unpopulated = || {
                self.find_all(&KEY_NAMES.concat())
                    .first()
                    .map(|&field| (field, KeyForm::NonMissing))
            };
            return forwarded.or_else(find_unpopulated).with_context(|| format!(
                "no field names the client, so choose one with --key, or count every request together with --one-key; {}", self.list_names()));
        };
        let has_conflicting_keys = |record: &Record| {
            let values = fields.iter().filter_map(|field| get_value(record, field));
            HashSet::from_iter(values).len() > 1
        };
        ensure!(
            !self.records.iter().any(has_conflicting_keys),
            "the client is ambiguous; choose --key {}",
            fields.join(" or --key ")
        );
        if fields[0] != "address" || self.find_all(&[LINE_FIELD]).is_empty() {
            return Ok((fields[0], KeyForm::NonMissing));
        }
        self.check_other_addresses()?;
        Ok((fields[0], KeyForm::FirstInList))
    }

    /// Fails if an access log has a second address before its time that may be the client's. An
    /// address that has no more distinct values than the default key is treated as a virtual
    /// host's.
    fn check_other_addresses(&self) -> Result<()> {
        let find_other_address = |record: &'a Record| {
            // The prefixes of syslog and Docker Compose end with these characters.
            let prefix = get_value(record, "prefix")
                .filter(|text| !text.ends_with(b":") && !text.ends_with(b"|"));
            let texts = [
                prefix,
                get_value(record, "identity"),
                get_value(record, "user"),
            ];
            texts.into_iter().flatten().flat_map(find_addresses).next()
        };
        let find_forwarded_address =
            |record: &'a Record| find_addresses(get_value(record, "proxied_for")?).next_back();
        let varies_more = HashSet::from_iter(self.records.iter().filter_map(find_other_address))
            .len()
            > HashSet::from_iter(self.iter_values("address")).len().max(1);
        let is_ambiguous = |record: &&'a Record| {
            find_forwarded_address(record)
                .or(find_other_address(record).filter(|_| varies_more))
                .is_some()
        };
        let Some(record) = self.records.iter().find(is_ambiguous) else {
            return Ok(());
        };
        let choices = [
            ("address", get_value(record, "address")),
            ("forwarded", find_forwarded_address(record)),
            (
                "first_address",
                get_value(record, LINE_FIELD).and_then(|line| find_addresses(line).next()),
            ),
        ];
        let describe_choice = |(name, value): (&str, Option<&[u8]>)| {
            Some(format!("--key {name} for {}", quote_bytes(value?)))
        };
        let choices = Vec::from_iter(choices.into_iter().filter_map(describe_choice));
        bail!(
            "the client is ambiguous, because a line has several addresses; choose {}, or give a --pattern",
            choices.join(", or ")
        )
    }

    /// Returns the smallest resolution of the field `time`, in seconds, or 0 if its values are
    /// exact.
    fn find_resolution(&self, time: &str, date: Option<&str>, options: &Options) -> u32 {
        let time_parser = &mut options.create_time_parser();
        let parsed_times = self.parse_times(time, date, time_parser);
        let resolutions = parsed_times
            .iter()
            .map(|(time, text)| time_parser.get_resolution(*time, text));
        resolutions
            .min()
            .filter(|_| !options.exact_times)
            .unwrap_or(0)
    }
}

/// Prepends `date` to `time` if `time` is only a time of day.
fn join_date<'a>(date: Option<&[u8]>, time: &'a [u8]) -> Cow<'a, [u8]> {
    match (date, time) {
        (Some(date), [_, b':', ..] | [_, _, b':', ..]) => [date, time].join(&b' ').into(),
        _ => time.into(),
    }
}

impl Selection {
    /// Chooses the fields from the sample `records` and the command's `options`.
    pub fn choose(records: &[Record], options: &Options) -> Result<Self> {
        let sample = Sample::new(records);
        let date = sample.find_all(&["date"]).first().copied();
        let time = sample.choose_time(date, options)?;
        let cost = options
            .cost
            .as_deref()
            .map(|name| sample.resolve(name))
            .transpose()?
            .map(|cost| cost.0);
        let has_only_used_fields = sample
            .names
            .iter()
            .all(|name| [Some(time), date, cost].contains(&Some(name.0)));
        let key = match &options.key {
            Some(name) => Some(sample.resolve(name)?),
            None if options.one_key || has_only_used_fields => None,
            None => Some(sample.choose_key()?),
        };
        let may_be_missing = key.is_some_and(|key| key.1 == KeyForm::LastAddress)
            || options.key.as_deref() == Some("user");
        let fallback = sample
            .resolve("address")
            .ok()
            .filter(|_| may_be_missing)
            .map(|address| address.0);

        let mut notes = Vec::new();
        let has_addresses = |name: &&str| {
            sample
                .iter_values(name)
                .any(|value| find_addresses(value).next().is_some())
        };
        if options.key.is_none()
            && key.is_some_and(|(name, form)| {
                form != KeyForm::LastAddress
                    && !KEY_NAMES[0].contains(&name)
                    && !normalize_name(name).contains("client")
            })
            && sample.find_all(FORWARDED_NAMES).iter().any(has_addresses)
        {
            notes.push(
                "the log has forwarded addresses; if the server is behind a proxy, give --key forwarded"
                    .into(),
            );
        }
        if let (None, Some(name)) = (cost, sample.find_all(&["cost"]).first()) {
            notes.push(format!(
                "each request cost 1; to use its field {name}, give --cost {name}"
            ));
        }
        if let Some(name) = cost.filter(|name| sample.iter_values(name).any(<[u8]>::is_empty)) {
            notes.push(format!("a request whose {name} is empty cost 1"));
        }
        let key_name = options.key.as_deref().or(key.map(|key| key.0));
        let key_description = key_name.map_or("under one key".into(), |name| format!("by {name}"));
        let cost_description = cost
            .map(|name| format!(", costing {name}"))
            .unwrap_or_default();
        Ok(Self {
            names: [Some(time), date, key.map(|key| key.0), fallback, cost]
                .map(|name| name.map(String::from)),
            key_form: key.map_or(KeyForm::NonMissing, |key| key.1),
            key_name: key_name.unwrap_or_default().into(),
            resolution_seconds: sample.find_resolution(time, date, options),
            description: format!(", {key_description}, at {time}{cost_description}"),
            notes,
        })
    }

    /// Returns the fixed selection of a trace. Fails if `options` names a field or a time format.
    pub fn for_trace(records: &[Record], options: &Options) -> Result<Self> {
        let has_choices = [
            &options.time,
            &options.key,
            &options.cost,
            &options.time_format,
        ]
        .iter()
        .any(|option| option.is_some());
        ensure!(
            !has_choices,
            "--time, --key, --cost and --time-format need named fields; name them with --pattern"
        );
        let key = (!options.one_key).then_some("key");
        Ok(Self {
            names: [Some("time"), None, key, None, Some("cost")].map(|name| name.map(String::from)),
            key_form: KeyForm::Verbatim,
            key_name: key.unwrap_or_default().into(),
            resolution_seconds: Sample::new(records).find_resolution("time", None, options),
            description: String::new(),
            notes: Vec::new(),
        })
    }

    /// Returns the index in `column_names` of each selected field.
    pub fn find_columns(&self, column_names: &[String]) -> [Option<usize>; SLOT_COUNT] {
        self.names.each_ref().map(|name| {
            column_names
                .iter()
                .position(|column| Some(column) == name.as_ref())
        })
    }

    pub fn has_one_key(&self) -> bool {
        self.names[2].is_none()
    }
}

impl KeyForm {
    /// Returns the key in the field `value`, or `None` if the key is missing.
    fn extract(self, value: &[u8]) -> Option<&[u8]> {
        let key = match self {
            Self::Verbatim => return Some(value).filter(|value| !value.is_empty()),
            Self::NonMissing => value,
            Self::FirstInList => value.split(|&byte| byte == b',').next()?,
            Self::FirstAddress => find_addresses(value).next()?,
            Self::LastAddress => find_addresses(value).next_back()?,
            Self::Path => {
                let target = value
                    .split(|&byte| byte == b' ')
                    .nth(1)
                    .filter(|_| !value.starts_with(b"/"))
                    .unwrap_or(value);
                return target
                    .split(|&byte| byte == b'?')
                    .next()
                    .filter(|path| !path.is_empty());
            }
        };
        Some(key).filter(|key| !is_missing(key))
    }
}

/// Converts the selected fields of each line to a request.
pub struct Converter<'a> {
    pub selection: Selection,
    pub time_parser: TimeParser<'a>,
}

impl<'a> Converter<'a> {
    pub fn new(selection: Selection, options: &'a Options) -> Self {
        Self {
            selection,
            time_parser: options.create_time_parser(),
        }
    }

    /// Returns the request in `values`, and whether its address has replaced a missing key. An
    /// error describes why the line is invalid.
    pub fn convert<'v>(&mut self, values: &'v Values<'_>) -> Result<(Request<'v>, bool), String> {
        let Selection {
            names: [time_name, _, key_name, _, cost_name],
            key_form,
            resolution_seconds,
            ..
        } = &self.selection;
        let [time, date, key, fallback, cost] = values.each_ref().map(Option::as_deref);
        let describe_missing_field = |name: &Option<String>| {
            format!(
                "the line has no field {:?}",
                name.as_deref().unwrap_or_default()
            )
        };
        let time_ns = self.time_parser.parse(&join_date(
            date,
            time.ok_or_else(|| describe_missing_field(time_name))?,
        ))?;
        let extracted = key.and_then(|key| key_form.extract(key));
        let is_key_replaced = key_name.is_some() && extracted.is_none();
        let extracted = extracted.or_else(|| KeyForm::FirstInList.extract(fallback?));
        let key = match (key_name, extracted, key) {
            (None, ..) => ONE_KEY,
            (_, Some(key), _) => key,
            (_, None, None) => return Err(describe_missing_field(key_name)),
            (_, None, Some(_)) => {
                return Err(
                    "the key is empty; to count every request together, give --one-key".into(),
                );
            }
        };
        let cost = match (cost_name, cost) {
            (None, _) | (_, Some(b"")) => 1,
            (_, Some(b"-")) => 0,
            (_, Some(text)) => parse_cost(text).ok_or_else(|| {
                format!(
                    "the cost {} is not a non-negative integer",
                    quote_bytes(text)
                )
            })?,
            (_, None) => return Err(describe_missing_field(cost_name)),
        };
        let resolution_seconds = if time_ns.is_multiple_of(time::NANOS_PER_SECOND) {
            *resolution_seconds
        } else {
            0
        };
        Ok((
            Request {
                time_ns,
                resolution_seconds,
                key,
                cost,
            },
            is_key_replaced,
        ))
    }
}

fn parse_cost(text: &[u8]) -> Option<u64> {
    let text = str::from_utf8(text).ok()?;
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}
