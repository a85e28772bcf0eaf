package native

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"limitry/internal/leaf"
)

func listDirectLeaves() map[string]uintptr {
	leaves := map[string]uintptr{
		"enterReserved": directLeaves.enterReserved, "allowAt": directLeaves.allowAt,
		"enterBreaker": directLeaves.enterBreaker, "succeed": directLeaves.succeed,
		"acquireShedderPermit": directLeaves.acquireShedderPermit, "releaseShedderPermit": directLeaves.releaseShedderPermit,
	}
	for kind := range kindCount {
		for operation, function := range directLeaves.run[kind] {
			leaves[fmt.Sprintf("run[%d][%d]", kind, operation)] = function
		}
		leaves[fmt.Sprintf("enter[%d]", kind)] = directLeaves.enter[kind]
		leaves[fmt.Sprintf("reserve[%d]", kind)] = directLeaves.reserve[kind]
		leaves[fmt.Sprintf("settle[%d]", kind)] = directLeaves.settle[kind]
	}
	maps.DeleteFunc(leaves, func(_ string, function uintptr) bool { return function == 0 })
	return leaves
}

type instruction struct {
	name, operands string
	next           int64
}

var prefixes = regexp.MustCompile(`^((addr32|data16|cs|ds|lock|notrack|rex\S*) +)*`)

// disassemble decodes the linked code that begins at address. It omits the last instructions, which
// may be truncated.
func disassemble(t *testing.T, address int64) map[int64]instruction {
	const byteCount, maxInstructionBytes = 16 << 10, 15
	file := filepath.Join(t.TempDir(), "code")
	if err := os.WriteFile(file, unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), byteCount), 0o600); err != nil {
		t.Fatal(err)
	}
	listing, err := exec.Command("objdump", "-D", "-b", "binary", "-m", "i386:x86-64", "--no-show-raw-insn",
		fmt.Sprintf("--adjust-vma=%#x", address), file).Output()
	if err != nil {
		t.Fatal(err)
	}
	code, next := map[int64]instruction{}, int64(-1)
	for _, line := range slices.Backward(strings.Split(string(listing), "\n")) {
		label, text, _ := strings.Cut(strings.TrimSpace(line), ":\t")
		lineAddress, err := strconv.ParseInt(label, 16, 64)
		if err != nil {
			continue
		}
		if words := append(strings.Fields(prefixes.ReplaceAllString(text, "")), "", ""); lineAddress+maxInstructionBytes < address+byteCount {
			code[lineAddress] = instruction{words[0], words[1], next}
		}
		next = lineAddress
	}
	return code
}

var (
	forbiddenName   = regexp.MustCompile(`^(lcall|call.|sys|int|ud|hlt|enter|leave|ljmp|lret|iret|loop|xbegin|pushf|popf|\(bad|\.byte)`)
	stackAdjustment = regexp.MustCompile(`^\$(0x[0-9a-f]+),%rsp$`)
	stackOperand    = regexp.MustCompile(`(-?0x[0-9a-f]+)?\(%rsp(,%\w+,\d)?\)`)
	stackCopy       = regexp.MustCompile(`^%rsp,`)
)

const (
	returnAddressBytes = 8
	// The System V ABI lets a function use this many bytes below its stack pointer.
	redZoneBytes = 128
)

// A stackAnalyzer finds the maximum stack size that a function and its callees use.
type stackAnalyzer struct {
	// getInstruction returns false if there is no code at address.
	getInstruction func(address int64) (instruction, bool)
	// The functions that are being analyzed, outermost first.
	callers []int64
}

func parseNumber(text string) int64 {
	// An unsigned operand beyond the range of int64 becomes math.MaxInt64.
	value, _ := strconv.ParseInt(text, 0, 64)
	return value
}

// measureStack follows every path through the function at entry, and every direct call. It returns
// the maximum stack size of any path, or an error if that cannot be bounded.
func (a *stackAnalyzer) measureStack(entry int64) (maxBytes int64, err error) {
	if slices.Contains(a.callers, entry) {
		return 0, fmt.Errorf("%#x is recursive", entry)
	}
	a.callers = append(a.callers, entry)
	defer func() { a.callers = a.callers[:len(a.callers)-1] }()

	type path struct{ address, depth int64 }
	depths := map[int64]int64{}
	for paths := []path{{entry, returnAddressBytes}}; len(paths) > 0; paths = paths[1:] {
		address, depth := paths[0].address, paths[0].depth
		if knownDepth, isKnown := depths[address]; isKnown && knownDepth == depth {
			continue
		} else if isKnown {
			return 0, fmt.Errorf("%#x is reached at depths %d and %d", address, knownDepth, depth)
		}
		step, exists := a.getInstruction(address)
		if !exists || forbiddenName.MatchString(step.name) {
			return 0, fmt.Errorf("%#x: %s %s is forbidden, or is not code", address, step.name, step.operands)
		}
		depths[address], maxBytes = depth, max(maxBytes, depth)

		otherOperands := stackOperand.ReplaceAllString(step.operands, "")
		if operand := stackOperand.FindStringSubmatch(step.operands); operand != nil {
			maxBytes = max(maxBytes, depth-parseNumber(operand[1]))
			// A computed address may be anywhere in the frame or its red zone.
			if step.name == "lea" || operand[2] != "" {
				maxBytes = max(maxBytes, depth+redZoneBytes)
			}
		}
		if (step.name == "mov" || step.name == "add") && stackCopy.MatchString(otherOperands) {
			otherOperands = stackCopy.ReplaceAllString(otherOperands, "")
			maxBytes = max(maxBytes, depth+redZoneBytes)
		}

		switch adjustment := stackAdjustment.FindStringSubmatch(step.operands); {
		case step.name == "ret" && step.operands == "" && depth == returnAddressBytes:
			continue
		case step.name == "sub" && adjustment != nil && parseNumber(adjustment[1]) < 1<<31:
			depth += parseNumber(adjustment[1])
		case step.name == "add" && adjustment != nil && parseNumber(adjustment[1]) < 1<<31:
			depth -= parseNumber(adjustment[1])
		// Compilers write an adjustment of 128 bytes as the opposite one of -128, which has a
		// shorter encoding.
		case step.name == "add" && step.operands == "$0xffffffffffffff80,%rsp":
			depth += 128
		case step.name == "sub" && step.operands == "$0xffffffffffffff80,%rsp":
			depth -= 128
		case step.name == "ret" || strings.HasPrefix(step.operands, "*") || strings.Contains(otherOperands, "sp"):
			return 0, fmt.Errorf("%#x: %s %s cannot be followed", address, step.name, step.operands)
		case strings.HasPrefix(step.name, "push"):
			depth += 8
		case step.name == "pop":
			depth -= 8
		case step.name == "call":
			calleeBytes, err := a.measureStack(parseNumber(step.operands))
			if err != nil {
				return 0, fmt.Errorf("%#x calls %s: %w", address, step.operands, err)
			}
			maxBytes = max(maxBytes, depth+calleeBytes)
		case step.name[0] == 'j':
			target, err := strconv.ParseInt(step.operands, 0, 64)
			if err != nil {
				return 0, fmt.Errorf("%#x: %s %s has no constant target", address, step.name, step.operands)
			}
			if paths = append(paths, path{target, depth}); step.name == "jmp" {
				continue
			}
		}
		paths = append(paths, path{step.next, depth})
	}
	return maxBytes, nil
}

func TestDirectCallsAreEnabledOnlyOnTestedPlatforms(t *testing.T) {
	build, _ := debug.ReadBuildInfo()
	isOff := slices.ContainsFunc(build.Settings, func(setting debug.BuildSetting) bool {
		return slices.Contains([]string{"-race", "-msan", "-asan"}, setting.Key) || strings.Contains(setting.Value, "limitry_cgo")
	})
	expectedCount := 27
	if _, areProven := findLeaves(); !areProven {
		t.Log("the library is from another compiler or other settings than capi/build.rs names")
		expectedCount = 0
	} else if isOff || runtime.GOOS+"/"+runtime.GOARCH != "linux/amd64" || !strings.HasPrefix(runtime.Version(), "go1.27") {
		expectedCount = 0
	}
	if count := len(listDirectLeaves()); count != expectedCount {
		t.Errorf("%d leaf functions are called directly, expected %d", count, expectedCount)
	}
}

func TestEachLeafHasABoundedStackAndNoIndirectCall(t *testing.T) {
	code := map[int64]instruction{}
	analyzer := stackAnalyzer{getInstruction: func(address int64) (instruction, bool) {
		if _, isDecoded := code[address]; !isDecoded {
			maps.Copy(code, disassemble(t, address))
		}
		step, exists := code[address]
		return step, exists
	}}
	leaves := listDirectLeaves()
	for _, name := range slices.Sorted(maps.Keys(leaves)) {
		byteCount, err := analyzer.measureStack(int64(leaves[name]))
		t.Log(name, "uses", byteCount, "bytes")
		if err != nil {
			t.Errorf("%s: %v", name, err)
		} else if byteCount > min(leaf.MaxStackBytes, maxLeafStackBytes) {
			t.Errorf("%s uses %d bytes of stack, expected at most %d", name, byteCount, maxLeafStackBytes)
		}
	}
}

// measureProgram runs the analysis on lines, each of which has its index as its address.
func measureProgram(lines ...string) (int64, error) {
	analyzer := stackAnalyzer{getInstruction: func(address int64) (instruction, bool) {
		if address >= int64(len(lines)) {
			return instruction{}, false
		}
		name, operands, _ := strings.Cut(lines[address], " ")
		return instruction{name, operands, address + 1}, true
	}}
	return analyzer.measureStack(0)
}

func TestTheAnalysisMeasuresFramesAndCallees(t *testing.T) {
	for _, program := range []struct {
		lines         []string
		expectedBytes int64
	}{
		{[]string{"push %rbx", "sub $0x100,%rsp", "mov %rax,-0x10(%rsp)", "add $0x100,%rsp", "pop %rbx", "ret"}, 288},
		{[]string{"push %rbx", "call 0x4", "pop %rbx", "ret", "sub $0x100,%rsp", "add $0x100,%rsp", "ret"}, 280},
		{[]string{"je 0x2", "call 0x3", "ret", "call 0x5", "ret", "ret"}, 24},
		{[]string{"add $0xffffffffffffff80,%rsp", "sub $0xffffffffffffff80,%rsp", "ret"}, 136},
		{[]string{"mov %rsp,%rbp", "ret"}, 136},
		{[]string{"add %rsp,%rax", "ret"}, 136},
		{[]string{"lea -0x8(%rsp),%rax", "ret"}, 136},
		{[]string{"mov %rax,(%rsp,%rcx,8)", "ret"}, 136},
	} {
		if byteCount, err := measureProgram(program.lines...); byteCount != program.expectedBytes || err != nil {
			t.Errorf("%q uses %d bytes (%v), expected %d", program.lines, byteCount, err, program.expectedBytes)
		}
	}
}

func TestTheAnalysisRejectsWhatItCannotBound(t *testing.T) {
	for _, line := range []string{
		"call *%rax", "call *0x8(%rip)", "call 0x0", "call 0x99", "syscall", "jmp *%rax", "jmp 0x99", "push %rax", "sub %rax,%rsp",
		"mov %rbp,%rsp", "lea 0x8(%rsp),%rsp", "and $0xffffffffffffffc0,%rsp", "xchg %rsp,%rax", "add %rsp,%rsp", "ud2",
	} {
		if _, err := measureProgram("je 0x2", line, "ret"); err == nil {
			t.Errorf("%s passed", line)
		}
		if _, err := measureProgram("call 0x3", "ret", "ret", "je 0x5", line, "ret"); err == nil {
			t.Errorf("%s passed in a callee", line)
		}
	}
}
