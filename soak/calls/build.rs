fn main() {
    println!("cargo::rerun-if-changed=calls.c");
    cc::Build::new()
        .file("calls.c")
        .include("../../include")
        .std("c23")
        .warnings_into_errors(true)
        .compile("calls");
}
