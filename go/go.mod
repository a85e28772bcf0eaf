module limitry

go 1.27
