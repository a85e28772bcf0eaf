package native

// A RefusalError is the error of a wait that a limit refused. Guards recognize it by its type,
// whichever package created it.
type RefusalError struct{ Message string }

func (r RefusalError) Error() string { return r.Message }
