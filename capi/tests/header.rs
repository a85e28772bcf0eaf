//! Generates the C headers, and checks that the committed ones are identical and that the library
//! and the Go module have their interface ID. `make header` rewrites the files.
//!
//! The declarations come from cbindgen and from `header/inline.h`. The templates in `header` set
//! their order, with these directives:
//!
//! - `@section TITLE` starts a numbered section, and `@about TEXT` adds a line to its comment.
//! - `@items NAME...` inserts declarations. Each must be inserted exactly once.
//! - `@contents` inserts the list of sections.
//! - `@inline_definitions` inserts the functions of `header/inline.h`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn resolve_path(relative_path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(relative_path)
}

fn read_file(relative_path: &str) -> String {
    fs::read_to_string(resolve_path(relative_path))
        .unwrap_or_else(|error| panic!("cannot read {relative_path}: {error}"))
}

fn run_cbindgen() -> String {
    let config = cbindgen::Config::from_file(resolve_path("header/cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new()
        .with_config(config)
        .with_src(resolve_path("src/lib.rs"));
    let mut output = Vec::new();
    builder.generate().unwrap().write(&mut output);
    String::from_utf8(output).unwrap()
}

/// Returns `item` without its leading doc comment.
fn strip_doc_comment(item: &str) -> &str {
    item.strip_prefix("/**")
        .and_then(|rest| rest.split_once("*/\n"))
        .map_or(item, |(_, code)| code)
}

/// Returns the name that `item` declares, or `None` for cbindgen's `extern "C"` lines.
fn parse_name(item: &str) -> Option<&str> {
    let first_line = strip_doc_comment(item).lines().next()?;
    let mut identifiers = first_line
        .split(|character: char| !character.is_alphanumeric() && character != '_')
        .filter(|word| word.to_lowercase().starts_with("limitry_"));
    if first_line.contains('(') {
        // A function, or the type of a function pointer.
        identifiers.find(|name| {
            first_line.contains(&format!("{name}(")) || first_line.contains(&format!("(*{name})"))
        })
    } else {
        identifiers.next()
    }
}

/// The C code that the templates insert.
#[derive(Default)]
struct Items {
    /// The declarations that no template has inserted yet, with their doc comments, by name.
    declarations: BTreeMap<String, String>,
    inline_definitions: Vec<String>,
}

impl Items {
    /// Adds the items of `source`, which are separated by empty lines.
    fn add_source(&mut self, source: &str) {
        for item in source.split("\n\n").map(str::trim) {
            let Some(name) = parse_name(item) else {
                assert!(item.contains("extern \"C\""), "unrecognised item: {item}");
                continue;
            };
            let code = strip_doc_comment(item);
            let declaration = if code.starts_with("LIMITRY_INLINE") {
                self.inline_definitions.push(code.to_owned());
                let (signature, _) = item.split_once(") {\n").unwrap();
                format!("{signature});")
            } else {
                item.to_owned()
            };
            self.declarations.insert(name.to_owned(), declaration);
        }
    }

    fn take_declaration(&mut self, name: &str) -> String {
        self.declarations
            .remove(name)
            .unwrap_or_else(|| panic!("@items has {name}, which is undefined or already inserted"))
    }

    fn render_template(&mut self, template: &str) -> String {
        let rule = "=".repeat(96);
        let titles = template
            .lines()
            .filter_map(|line| line.strip_prefix("@section "));
        let mut section_count = 0;
        let mut output = Vec::new();
        let mut lines = template.lines().peekable();
        while let Some(line) = lines.next() {
            match line.split_once(' ').unwrap_or((line, "")) {
                ("@section", title) => {
                    section_count += 1;
                    output.push(format!("/* {rule}\n * {section_count}. {title}"));
                    let is_about = |line: &&str| line.starts_with("@about ");
                    if lines.peek().is_some_and(is_about) {
                        output.push(" *".to_owned());
                    }
                    while let Some(about) = lines.next_if(is_about) {
                        output.push(about.replacen("@about", " *", 1));
                    }
                    output.push(format!(" * {} */", &rule[2..]));
                }
                ("@items", names) => {
                    for name in names.split(' ') {
                        if output.last().is_some_and(|previous| !previous.is_empty()) {
                            output.push(String::new());
                        }
                        output.push(self.take_declaration(name));
                    }
                }
                ("@contents", _) => {
                    for (number, title) in (1..).zip(titles.clone()) {
                        output.push(format!(" * {number:3}. {title}"));
                    }
                }
                ("@inline_definitions", _) => output.push(self.inline_definitions.join("\n\n")),
                _ => output.push(line.to_owned()),
            }
        }
        output.join("\n") + "\n"
    }
}

#[test]
fn generated_files_are_up_to_date() {
    let mut items = Items::default();
    items.add_source(&run_cbindgen());
    items.add_source(&read_file("header/inline.h"));
    let public_header = items
        .render_template(&read_file("header/limitry.h.in"))
        .replace("@VERSION@", env!("CARGO_PKG_VERSION"));
    let internal_header = items.render_template(&read_file("header/limitry_internal.h.in"));
    assert!(
        items.declarations.is_empty(),
        "add {:?} to an @items line of capi/header/limitry.h.in",
        items.declarations.keys()
    );

    let hash = siphasher::sip::SipHasher13::new()
        .hash(format!("{public_header}{internal_header}").as_bytes());
    let interface_id = format!("{:#010x}", hash as u32);
    let public_header = public_header.replace("@INTERFACE_ID@", &interface_id);
    let go_header =
        format!("/* Written by `make header`. */\n#define BRIDGE_INTERFACE_ID {interface_id}u\n");
    for (path, expected) in [
        ("../include/limitry.h", public_header),
        ("../include/limitry_internal.h", internal_header),
        ("../go/internal/native/interface_id.h", go_header),
        ("src/interface_id.in", format!("{interface_id}\n")),
    ] {
        if env::var_os("LIMITRY_WRITE_HEADER").is_some() {
            fs::write(resolve_path(path), &expected).unwrap();
        }
        assert!(
            read_file(path) == expected,
            "{path} is out of date: run `make header`"
        );
    }
}
